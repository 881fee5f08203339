//go:build verbs && cgo

package verbs

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/verbs/internal/ibv"
	"github.com/dpeng/dpeng/hw/wire"
)

// resolveTimeout bounds neighbor resolution and a path query.
const resolveTimeout = 5 * time.Second

// Resolve implements [hw.Connector]. On RoCE, a loopback address is replaced by the device's
// own address. Only the address is resolved here: Connect resolves the path, which depends on
// ConnParams.ACKTimeout.
func (d *device) Resolve(ctx context.Context, service netip.AddrPort) (hw.Handshake, error) {
	if err := d.checkActive(); err != nil {
		return nil, err
	}
	localAddrs := d.chooseLocalAddrs(service.Addr())
	if service.Addr().IsLoopback() && len(localAddrs) > 0 {
		service = netip.AddrPortFrom(localAddrs[0], service.Port())
	}
	// Try the routing table's choice first. If it selects another device, as it may with two
	// adapters in one subnet, retry with each of this device's addresses as the source.
	var firstErr error
	for _, from := range append([]netip.Addr{{}}, localAddrs...) {
		h := d.newHandshake()
		otherDevice, err := h.resolveAddr(ctx, from, service)
		if err == nil {
			return h, nil
		}
		firstErr = cmp.Or(firstErr, err)
		if h.Close(); !otherDevice { //nolint:errcheck // It never fails.
			break
		}
	}
	return nil, firstErr
}

// checkActive returns an error unless at least one port is active.
func (d *device) checkActive() (firstErr error) {
	d.checkPresence()
	for num := 1; num <= d.info.Ports; num++ {
		p, err := d.PortInfo(num)
		if err = cmp.Or(err, d.err()); err != nil || p.State == hw.PortActive {
			return err
		}
		firstErr = cmp.Or(firstErr, d.portDownError(num, &p))
	}
	return firstErr
}

// chooseLocalAddrs returns, for each active RoCE port, the best source address for peer.
func (d *device) chooseLocalAddrs(peer netip.Addr) (addrs []netip.Addr) {
	for num := 1; num <= d.info.Ports; num++ {
		if p, _ := d.PortInfo(num); p.LinkLayer == hw.Ethernet && p.State == hw.PortActive {
			if i, err := p.ChooseGID(peer); err == nil {
				addrs = append(addrs, wire.AddrOf(p.GIDs[i]).WithZone(d.sysfs.Interface(num, i)))
			}
		}
	}
	return addrs
}

// resolveAddr resolves service. otherDevice reports that the route uses another device.
func (h *handshake) resolveAddr(ctx context.Context, from netip.Addr, service netip.AddrPort) (otherDevice bool, err error) {
	d := h.device
	d.cm.mu.Lock()
	h.id, err = d.newID(h)
	d.cm.mu.Unlock()
	if err != nil {
		return false, err
	}
	err = h.runStep(ctx, func() error {
		if err := h.id.ResolveAddr(from, service, resolveTimeout); err != nil {
			return fmt.Errorf("%w: no RDMA device has a route to %v: %w", hw.ErrUnreachable, service.Addr(), err)
		}
		return nil
	})
	if err != nil {
		return false, err
	}
	err = h.withLock(func() error {
		info := h.id.RouteInfo()
		if otherDevice = info.Device != d.info.Name; otherDevice {
			return fmt.Errorf("%w: the route to %v uses device %s, expected %s", hw.ErrUnreachable, service.Addr(), info.Device, d.info.Name)
		}
		return h.recordRoute(info)
	})
	return otherDevice, err
}

// recordRoute sets h.route from info.
func (h *handshake) recordRoute(info ibv.RouteInfo) error {
	p, err := h.device.PortInfo(info.Port)
	if err != nil {
		return err
	}
	gidIndex, err := p.ChooseGID(wire.AddrOf(info.GID))
	h.route = hw.Route{Port: info.Port, GIDIndex: gidIndex, Local: info.Local, Remote: info.Remote}
	return err
}
