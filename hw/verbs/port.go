//go:build verbs && cgo

package verbs

import (
	"cmp"
	"errors"
	"fmt"
	"sync"
	"syscall"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/driver"
	"github.com/dpeng/dpeng/hw/verbs/internal/ibv"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/sysfs"
)

// portCacheTTL is how long a port's cached state is valid if no event invalidates it. An MTU
// change raised no event, and a query may read a hundred sysfs files.
const portCacheTTL = time.Second

// A port caches the state of one port. mu guards state and cacheExpiry, and is a leaf lock.
type port struct {
	countersAtOpen hw.Counters

	mu          sync.Mutex
	state       ibv.Port // its slices are replaced, never modified
	cacheExpiry time.Time
}

func (p *port) invalidateCache() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.cacheExpiry = time.Time{}
}

// queryPort returns the state of port num. All ports of a lost device are down.
func (d *device) queryPort(num int) (ibv.Port, error) {
	if num < 1 || num > len(d.ports) {
		return ibv.Port{}, fmt.Errorf("%w: port %d: %s has ports 1 to %d", hw.ErrInvalid, num, d.info.Name, len(d.ports))
	}
	p := &d.ports[num-1]
	p.mu.Lock()
	defer p.mu.Unlock()
	switch err := d.err(); {
	case errors.Is(err, hw.ErrClosed):
		return ibv.Port{}, err
	case err != nil:
		p.state.State = hw.PortDown
	case time.Now().After(p.cacheExpiry):
		state, err := d.context.QueryPort(num)
		if err = cmp.Or(err, sysfs.HideForeignGIDs(&state.PortInfo)); err != nil {
			return ibv.Port{}, fmt.Errorf("query port %d: %w", num, err)
		}
		p.state, p.cacheExpiry = state, time.Now().Add(portCacheTTL)
	}
	return p.state, nil
}

func (d *device) Port(num int) (hw.PortInfo, error) {
	info, err := d.PortInfo(num)
	return info.Clone(), err
}

// PortInfo implements [driver.Ports].
func (d *device) PortInfo(num int) (hw.PortInfo, error) {
	state, err := d.queryPort(num)
	return state.PortInfo, err
}

// CheckPath implements [driver.Ports].
func (d *device) CheckPath(num int, path hw.Path) error {
	p, err := d.PortInfo(num)
	if err = cmp.Or(err, d.err()); err != nil {
		return err
	}
	if p.State != hw.PortActive {
		return d.portDownError(num, &p)
	}
	switch err := driver.CheckPath(&p, path); {
	case err != nil:
		return err
	case !path.Global && p.LinkLayer == hw.Ethernet:
		return fmt.Errorf("%w: %w", hw.ErrInvalid, wire.ErrNoGRH)
	case !path.Global:
		return nil
	}
	switch from, to := wire.AddrOf(p.GIDs[path.GIDIndex]), wire.AddrOf(path.DGID); {
	case from.IsUnspecified():
		return fmt.Errorf("%w: GID index %d is unused, or belongs to another network namespace: see dpeng devices", hw.ErrInvalid, path.GIDIndex)
	case p.GIDTypes[path.GIDIndex] == hw.GIDRoCEv2 && from.Is4() != to.Is4():
		return fmt.Errorf("%w: GID %d is %v and the peer is %v: both need the same version of IP", hw.ErrUnreachable, path.GIDIndex, from, to)
	}
	return nil
}

func (d *device) adaptPath(num int, path hw.Path) hw.Path {
	p, _ := d.queryPort(num) // On failure, the path is rejected elsewhere.
	return applyPortRequirements(path, &p)
}

// applyPortRequirements sets the fields of path that port p requires. A virtual function needs
// a GRH even on InfiniBand. The kernel gives a connected QP the hop limit of its IP route, but
// the mlx5 and mlx4 providers send a datagram with path.HopLimit, even if it is 0.
func applyPortRequirements(path hw.Path, p *ibv.Port) hw.Path {
	path.Global = path.Global || p.GRHRequired
	if p.LinkLayer == hw.Ethernet {
		path.HopLimit = cmp.Or(path.HopLimit, hw.DefaultHopLimit)
	}
	return path
}

// explainPath adds the likely cause to err, which the kernel returned for a path that passed
// CheckPath.
func explainPath(path hw.Path, err error) error {
	for _, errno := range []error{syscall.ETIMEDOUT, syscall.ENETUNREACH, syscall.EHOSTUNREACH, syscall.ENODATA} {
		if errors.Is(err, errno) {
			return fmt.Errorf("%w: GID %d has no route to %v, or neighbor resolution failed: %w", hw.ErrUnreachable, path.GIDIndex, wire.AddrOf(path.DGID), err)
		}
	}
	return err
}

func (d *device) Counters(num int) (hw.Counters, error) {
	d.checkPresence() // The counters of a removed device would read as zeros.
	if _, err := d.queryPort(num); err != nil || d.isLost() {
		return hw.Counters{}, cmp.Or(err, d.err())
	}
	return d.sysfs.CountersSince(num, d.ports[num-1].countersAtOpen), nil
}

func (d *device) Register(num int, _ hw.Entry) (int, error) { return 0, d.Unregister(num, nil) }

func (d *device) Unregister(num int, _ hw.Entry) error {
	_, err := d.queryPort(num)
	return cmp.Or(err, fmt.Errorf("%w: the kernel manages the port tables of %s: use ip address, ip link or the subnet manager", hw.ErrInvalid, d.info.Name))
}
