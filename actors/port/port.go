// Package port is the actor that owns a port. It caches the port's state and tables,
// refreshes them on each asynchronous event from the device, and sends an [Event] to every
// subscriber. Get a port from engine.Engine.Port.
package port

import (
	"cmp"
	"fmt"

	"github.com/asynkron/protoactor-go/actor"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/engineapi"
	"github.com/dpeng/dpeng/internal/mailbox"
)

func init() { engineapi.SpawnPort = spawnPort }

// A Port is the handle of a port actor. Any goroutine or handler may use it.
type Port struct {
	system  *actor.ActorSystem
	pid     *actor.PID
	mailbox mailbox.Mailbox
	device  hw.Device
	num     int

	// Guarded by ownership of mailbox.
	info        hw.PortInfo
	subscribers actor.PIDSet
	isStopped   bool
}

func spawnPort(system *actor.ActorSystem, device hw.Device, num int) (engineapi.Handle, error) {
	info, err := device.Port(num)
	if err != nil {
		return nil, err
	}
	p := &Port{system: system, device: device, num: num, info: info}
	p.pid = p.mailbox.Spawn(system, "port", p.receive)
	p.mailbox.Isolate()
	return p, nil
}

// PID returns the actor's address, which other actors can watch.
func (p *Port) PID() *actor.PID { return p.pid }

// Num returns the port number, which starts at 1.
func (p *Port) Num() int { return p.num }

// Info returns a copy of the port's state and tables as of its last event, Register or Unregister.
func (p *Port) Info() (info hw.PortInfo, err error) {
	err = p.runExclusive(func() error {
		info = p.info.Clone()
		return nil
	})
	return info, err
}

// Register adds a reference to a GID, P_Key, MAC or VLAN and returns its table index,
// as [hw.Device.Register] does. Subscribers receive an event if the table changes.
func (p *Port) Register(entry hw.Entry) (index int, err error) {
	err = p.runExclusive(func() (err error) {
		index, err = p.device.Register(p.num, entry)
		return cmp.Or(err, p.refreshInfo())
	})
	return index, err
}

// Unregister releases one reference that Register added.
func (p *Port) Unregister(entry hw.Entry) error {
	return p.runExclusive(func() error { return cmp.Or(p.device.Unregister(p.num, entry), p.refreshInfo()) })
}

// runExclusive runs operation while owning the actor, unless the actor has stopped.
func (p *Port) runExclusive(operation func() error) error {
	if p.mailbox.Acquire() {
		defer p.mailbox.Release()
		if !p.isStopped {
			return operation()
		}
	}
	return fmt.Errorf("port %d: %w", p.num, hw.ErrClosed)
}

func (p *Port) refreshInfo() error {
	info, err := p.device.Port(p.num)
	if err == nil {
		p.info = info
	}
	return err
}
