// Package roce is the state that the udp and eth media share: a port that tracks a network
// interface, its GID, P_Key, MAC and VLAN tables, and its sockets.
//
// A netlink goroutine delivers each change of the interface. The medium updates its tables
// and sockets, and the port then raises the HCA's port events.
package roce

import (
	"cmp"
	"fmt"
	"reflect"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/wireutil"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
	"github.com/dpeng/dpeng/hw/soft/internal/netdev"
	"github.com/dpeng/dpeng/hw/soft/internal/sock"
	"github.com/dpeng/dpeng/hw/soft/internal/transport"
	"github.com/dpeng/dpeng/hw/wire"
)

// A Port is an Ethernet port on a network interface. After Start, the HCA's lock guards
// its fields, and every method except Close requires that lock.
type Port struct {
	*hca.Port
	Tables
	Host      *netdev.Host
	Interface netdev.Interface
	LID       hw.LID
	Sockets   *sock.Set
	// BufferSize is the receive buffer size of the port's sockets.
	BufferSize sock.BufferSize

	// HandleError is the function given to SetErrorHandler.
	HandleError func(err transport.DeliveryError, packet []byte)

	info        hw.PortInfo   // its slices are replaced, never written
	nextLogTime time.Duration // rate limit of LogDeliveryError
}

// NewPort returns a port in the calling thread's network namespace.
func NewPort(port *hca.Port, framing wire.Framing) (*Port, error) {
	port.Framing = framing
	host, err := netdev.Open()
	if err != nil {
		return nil, err
	}
	sockets, err := sock.NewSet(port.Wake)
	if err != nil {
		host.Close()
		return nil, err
	}
	return &Port{Port: port, Tables: newTables(port), Host: host, Sockets: sockets, BufferSize: sock.DefaultBufferSize}, nil
}

// Start makes the port track the interface that selector identifies, whose present state is
// p.Interface. After each change it calls syncTables, which updates the tables and the
// sockets. It repeats that call every second while it fails or returns pending.
func (p *Port) Start(selector netdev.Selector, syncTables func() (pending bool, err error)) error {
	if err := p.checkMTU(); err != nil {
		return err
	}
	p.info = p.buildInfo()
	var lastError string
	p.Host.Watch(selector, p.Interface, func(iface netdev.Interface, readErr error) (retry bool) {
		p.Lock()
		old := p.Interface
		p.Interface = iface
		pending, err := syncTables()
		p.publishInfo()
		p.Unlock()

		p.logPresence(selector, &old, &iface)
		if err = cmp.Or(readErr, err); err == nil {
			lastError = ""
		} else if err.Error() != lastError {
			lastError = err.Error()
			p.Logger.Warn("port does not match its interface", "port", p.Num, "interface", iface.Name, "error", err)
		}
		return pending || err != nil
	})
	return nil
}

// logPresence logs the loss and the recovery of the port's interface or address. One
// update may include both.
func (p *Port) logPresence(selector netdev.Selector, old, next *netdev.Interface) {
	wasPresent, isPresent, replaced := selector.Matches(old), selector.Matches(next), old.Generation != next.Generation
	attributes := []any{"port", p.Num}
	if selector.Addr.IsValid() {
		attributes = append(attributes, "address", selector.Addr)
	}
	if wasPresent && (!isPresent || replaced) {
		p.Logger.Warn("port lost its interface or address", append(attributes, "interface", old.Name)...)
	}
	if isPresent && (!wasPresent || replaced) {
		p.Logger.Info("port recovered its interface", append(attributes, "interface", next.Name)...)
	}
}

func (p *Port) checkMTU() error {
	if _, ok := wireutil.ActiveMTU(p.Interface.MTU); !ok {
		return fmt.Errorf("%w: the MTU of %s is %d, and RoCE needs %d: run `ip link set %[2]s mtu 1500`",
			hw.ErrUnreachable, p.Interface.Name, p.Interface.MTU, int(minMTU)+wireutil.RoCEOverhead)
	}
	return nil
}

const minMTU hw.MTU = 256

func (p *Port) buildInfo() hw.PortInfo {
	mtu, fits := wireutil.ActiveMTU(p.Interface.MTU)
	info := hw.PortInfo{
		State: hw.PortDown, LinkLayer: hw.Ethernet, MTU: max(mtu, minMTU), LID: p.LID,
		GIDs: p.Loaded.GIDs, PKeys: p.PKeys.Values(), MACs: p.Loaded.MACs, VLANs: p.Loaded.VLANs,
	}
	if p.Interface.Up && fits {
		info.State = hw.PortActive
	}
	if len(info.GIDs) == 0 {
		info.GIDs = []hw.GID{{}} // Index 0 is always valid.
	}
	return info
}

// publishInfo updates p.info, and raises an event for each kind of change.
func (p *Port) publishInfo() {
	old := p.info
	p.info = p.buildInfo()
	if old.State != p.info.State {
		kind := hw.EventPortDown
		if old.State = p.info.State; old.State == hw.PortActive {
			kind = hw.EventPortActive
		}
		p.ReportChange(kind)
	}
	if !reflect.DeepEqual(old, p.info) {
		p.ReportChange(hw.EventPortChanged)
	}
}

// Info returns the port's state. The caller must not write to its tables.
func (p *Port) Info() hw.PortInfo { return p.info }

// PacketCapacity implements [transport.Medium].
func (p *Port) PacketCapacity(mtu hw.MTU) int {
	return p.BufferSize.FrameCapacity(wire.MaxFrameSize - wire.MaxPayloadSize + int(mtu))
}

// Close stops tracking the interface, and closes the sockets.
func (p *Port) Close() {
	p.Host.Close()
	p.Sockets.Close()
}
