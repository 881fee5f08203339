//go:build verbs && cgo

package verbs

import (
	"cmp"
	"errors"
	"fmt"
	"sync"
	"syscall"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/driver"
	"github.com/dpeng/dpeng/hw/mad"
	"github.com/dpeng/dpeng/hw/verbs/internal/ibv"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/madtransport"
)

var _ madtransport.Device = (*device)(nil)

var errResponseOverIPv4 = fmt.Errorf("%w: Linux drops MAD responses that arrive over IPv4: use an IPv6 GID", hw.ErrInvalid)

// A transport sends and receives the MADs of one umad registration. mu guards agent.
type transport struct {
	driver.Object
	device  *device
	port    int
	watcher *watcher

	mu    sync.RWMutex
	agent *ibv.Agent // nil once closed
}

// RegisterMAD implements [madtransport.Device].
func (d *device) RegisterMAD(port int, filter mad.Filter, deliver func(*mad.MAD, mad.Address)) (madtransport.Transport, error) {
	t := &transport{device: d, port: port}
	err := d.create(&t.Object, "MAD agent", nil, func() (func() error, error) {
		agent, err := d.openAgent(port, filter)
		if err != nil {
			return nil, err
		}
		t.agent = agent
		t.watcher, err = startWatcher(agent.FD(), func() {
			for m, from, ok := agent.Next(); ok; m, from, ok = agent.Next() {
				deliver(m, from)
			}
		})
		if err != nil {
			agent.Close()
		}
		return t.free, err
	})
	if err != nil {
		return nil, err
	}
	return t, nil
}

func (d *device) openAgent(port int, filter mad.Filter) (*ibv.Agent, error) {
	p, err := d.queryPort(port)
	if err != nil {
		return nil, err
	}
	if filter.Class.IsSubnet() && p.LinkLayer != hw.InfiniBand {
		return nil, fmt.Errorf("%w: subnet management needs an InfiniBand port", hw.ErrInvalid)
	}
	agent, err := ibv.OpenAgent(d.info.Name, port)
	if err != nil {
		return nil, cmp.Or(checkDeviceNode(cmp.Or(d.sysfs.MADNode(port), "umad0"), "ib_umad"), err)
	}
	if err = agent.Register(filter); err == nil {
		return agent, nil
	}
	agent.Close()
	if errors.Is(err, syscall.EINVAL) && len(filter.Methods) > 0 { // The kernel returns EINVAL for both causes.
		err = fmt.Errorf("%w: the kernel or another program has registered these methods of class %#x, or the kernel does not allow the class", hw.ErrBusy, filter.Class)
	}
	return nil, err
}

func (t *transport) free() error {
	t.watcher.stop()
	t.mu.Lock()
	defer t.mu.Unlock()
	t.agent.Close()
	t.agent = nil
	return nil
}

func (t *transport) Send(m *mad.MAD, to mad.Address, retry mad.Retry) error {
	t.mu.RLock()
	defer t.mu.RUnlock()
	if t.agent == nil {
		return fmt.Errorf("MAD agent: %w", hw.ErrClosed)
	}
	// The kernel matches a response to its request by the GID in the GRH, which RoCEv2 over
	// IPv4 does not have.
	if retry.Timeout > 0 && to.Global && wire.AddrOf(to.DGID).Is4() && t.isRoCEv2(to.GIDIndex) {
		return errResponseOverIPv4
	}
	if err := t.agent.Send(m, to, retry); err != nil {
		return fmt.Errorf("send MAD: %w", explainPath(to.Path, err))
	}
	return nil
}

func (t *transport) isRoCEv2(gidIndex uint8) bool {
	p, _ := t.device.PortInfo(t.port) // On failure, the send fails too.
	return int(gidIndex) < len(p.GIDTypes) && p.GIDTypes[gidIndex] == hw.GIDRoCEv2
}

// Resend does nothing: the kernel retransmits requests.
func (*transport) Resend(*mad.MAD, mad.Address) error { return nil }
