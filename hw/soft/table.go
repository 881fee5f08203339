package soft

import (
	"fmt"

	"github.com/dpeng/dpeng/hw"
)

// A tableLink is a link whose address tables can change.
type tableLink interface {
	Register(hw.Entry) (int, error)
	Unregister(hw.Entry) error
}

func (d *device) Register(port int, entry hw.Entry) (index int, err error) {
	err = d.changeTables(port, func(r tableLink) (err error) {
		index, err = r.Register(entry)
		return err
	})
	return index, err
}

func (d *device) Unregister(port int, entry hw.Entry) error {
	return d.changeTables(port, func(r tableLink) error { return r.Unregister(entry) })
}

func (d *device) changeTables(port int, change func(tableLink) error) error {
	d.hca.Lock()
	defer d.hca.Unlock()
	link, err := d.hca.Link(port)
	if err != nil {
		return err
	}
	if r, ok := link.(tableLink); ok {
		return change(r)
	}
	return fmt.Errorf("%w: the tables of port %d are fixed: use a udp or eth port", hw.ErrInvalid, port)
}
