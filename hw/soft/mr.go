package soft

import (
	"errors"
	"fmt"
	"slices"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/driver"
	"github.com/dpeng/dpeng/hw/internal/memlimit"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
	"github.com/dpeng/dpeng/internal/mmap"
)

type mr struct {
	driver.Region
	owner  *device
	keys   *driver.KeyTable
	region hca.Region
}

func (p *pd) Alloc(size int, access hw.Access) (hw.MR, error) {
	if err := driver.CheckRegion(size, access, p.owner.info.Caps); err != nil {
		return nil, fmt.Errorf("allocate memory: %w", err)
	}
	release, err := memlimit.Reserve(size)
	if err != nil {
		return nil, fmt.Errorf("allocate memory: %w", err)
	}
	defer release()
	sharing := mmap.Sharing(access&(hw.RemoteWrite|hw.RemoteAtomic) != 0)
	segment, err := mmap.NewSegment("dpeng-region", hca.SegmentSize(size), sharing)
	if err != nil {
		return nil, err
	}
	segment.UseHugePages()
	m, err := p.register(hca.Region{Mem: segment.Bytes()[:size:size], Access: access, Segment: segment})
	if err != nil {
		return nil, errors.Join(err, segment.Close())
	}
	return m, nil
}

func (p *pd) Register(buf []byte, access hw.Access) (hw.MR, error) {
	if err := driver.CheckRegion(len(buf), access, p.owner.info.Caps); err != nil {
		return nil, fmt.Errorf("register memory: %w", err)
	}
	release, err := memlimit.ReserveUntouched(buf, access)
	if err != nil {
		return nil, fmt.Errorf("register memory: %w", err)
	}
	defer release()
	return p.register(hca.Region{Mem: slices.Clip(buf), Access: access})
}

func (p *pd) register(region hca.Region) (hw.MR, error) {
	// Like pinning, this detects invalid memory now and keeps page faults off the data
	// path.
	if err := mmap.Populate(region.Mem, region.Access.Has(hw.LocalWrite)); err != nil {
		return nil, fmt.Errorf("%w: %w", hw.ErrInvalid, err)
	}
	d := p.owner
	m := &mr{Mem: region.Mem, owner: d, keys: &p.keys, region: region}
	m.region.PD = p.num()
	var unmap func() error
	if region.Segment != nil {
		unmap = region.Segment.Close
	}
	err := d.objects.CreateRegion(&m.Region, &p.Object, func() error {
		d.hca.Lock()
		defer d.hca.Unlock()
		if err := d.hca.Register(&m.region); err != nil {
			return err
		}
		m.LKey, m.RKey = m.region.Key, m.region.Key
		m.keys.Add(&m.Region, region.Access)
		return nil
	}, m.deregister, unmap)
	if err != nil {
		return nil, err
	}
	return m, nil
}

func (m *mr) Deregister() error { return m.RunIfOpen(m.deregister) }

func (m *mr) deregister() error {
	m.keys.Remove(&m.Region)
	h := m.owner.hca
	h.Lock()
	defer h.Unlock()
	h.Revoke(&m.region)
	return nil
}
