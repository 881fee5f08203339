//go:build verbs && cgo

package verbs

import (
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/driver"
	"github.com/dpeng/dpeng/hw/internal/memlimit"
	"github.com/dpeng/dpeng/hw/verbs/internal/ibv"
)

type mr struct {
	driver.Region
	device *device
	keys   *driver.KeyTable
	kernel *ibv.MR // nil once deregistered
}

func (p *pd) Alloc(size int, access hw.Access) (hw.MR, error) {
	if err := driver.CheckRegion(size, access, p.device.info.Caps); err != nil {
		return nil, fmt.Errorf("allocate memory: %w", err)
	}
	release, err := memlimit.Reserve(size)
	if err != nil {
		return nil, fmt.Errorf("allocate memory: %w", err)
	}
	defer release()
	mem, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, fmt.Errorf("allocate %d bytes: %w", size, err)
	}
	// Both hints are optional. A fork then copies no pinned pages, and the device has fewer
	// pages to translate.
	_, _ = unix.Madvise(mem, unix.MADV_DONTFORK), unix.Madvise(mem, unix.MADV_HUGEPAGE)
	m, err := p.register(mem, access, func() error { return unix.Munmap(mem) })
	if err != nil {
		return nil, errors.Join(err, unix.Munmap(mem))
	}
	return m, nil
}

func (p *pd) Register(buf []byte, access hw.Access) (hw.MR, error) {
	if err := driver.CheckRegion(len(buf), access, p.device.info.Caps); err != nil {
		return nil, fmt.Errorf("register memory: %w", err)
	}
	release, err := memlimit.ReserveUntouched(buf, access)
	if err != nil {
		return nil, fmt.Errorf("register memory: %w", err)
	}
	defer release()
	return p.register(slices.Clip(buf), access, nil)
}

func (p *pd) register(mem []byte, access hw.Access, unmap func() error) (hw.MR, error) {
	d := p.device
	m := &mr{Mem: mem, device: d, keys: &p.keys}
	err := d.objects.CreateRegion(&m.Region, &p.Object, func() (err error) {
		if err := d.err(); err != nil {
			return err
		}
		if m.kernel, err = p.kernel.Register(m.Mem, d.supportedAccess(access)); err != nil {
			return explainRegister(m.Mem, err)
		}
		m.LKey, m.RKey = m.kernel.LKey, m.kernel.RKey
		m.keys.Add(&m.Region, access)
		return nil
	}, m.deregister, unmap)
	if err != nil {
		return nil, err
	}
	return m, nil
}

// supportedAccess removes RemoteAtomic from access on a device without atomics, which would
// reject the flag.
func (d *device) supportedAccess(access hw.Access) hw.Access {
	if !d.info.Caps.Has(hw.CapAtomic) {
		return access &^ hw.RemoteAtomic
	}
	return access
}

func (m *mr) Deregister() error { return m.RunIfOpen(m.deregister) }

func (m *mr) deregister() error {
	if m.kernel != nil {
		if err := m.device.ignoreIfLost(m.kernel.Close()); err != nil {
			return fmt.Errorf("deregister memory region: %w", err)
		}
		m.kernel = nil
		m.keys.Remove(&m.Region)
	}
	return nil
}

func (p *pd) CheckSGE(sge hw.SGE, required hw.Access) error { return p.keys.Check(sge, required) }
