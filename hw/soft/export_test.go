package soft

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
)

// OpenWith creates a device from h, with one port whose link open returns.
func OpenWith(h *hca.HCA, open func(*hca.Port) (hca.Link, error)) (hw.Device, error) {
	d, err := newDevice(Config{Name: "simulated"}, h)
	if err != nil {
		return nil, err
	}
	return d, d.addPort(nil, open)
}
