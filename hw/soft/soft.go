// Package soft is a software HCA that needs no hardware, privilege or kernel module.
//
// It consists of a driver and a device that communicate only through ring memory and
// doorbells, in the byte layouts of a real adapter. A post writes a WQE and rings the
// doorbell, on which the device transmits the request over the port's link. A poll lets the
// device receive packets and write CQEs, and then reads those. The driver is the same code
// that would drive the real adapter.
package soft

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"strings"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/driver"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/soft/fault"
	"github.com/dpeng/dpeng/hw/soft/internal/eth"
	"github.com/dpeng/dpeng/hw/soft/internal/faultinject"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
	"github.com/dpeng/dpeng/hw/soft/internal/shm"
	"github.com/dpeng/dpeng/hw/soft/internal/transport"
	"github.com/dpeng/dpeng/hw/soft/internal/udp"
	"github.com/dpeng/dpeng/internal/mmap"
)

// Config describes a software HCA.
type Config struct {
	// Name is a comma-separated list of ports. Each is one of
	//
	//	shm[:FABRIC]
	//	udp[:ADDR[:PORT]] or udp:IFACE[:PORT]
	//	eth:IFACE[:VLAN]
	Name string
	// Format is the ring format, by default mlx5. See [FormatNamed].
	Format format.Format
	// Capture, if set, is called with each frame that a port sends or receives.
	// It must not keep the frame, or call the device.
	Capture func(link hw.LinkLayer, frame []byte)
	// Faults are injected on every port.
	Faults fault.Link
	// Logger receives errors that no call can return. By default nothing is logged.
	Logger *slog.Logger
}

// Names lists the devices that need no address.
func Names() []string { return []string{"shm", "udp"} }

type device struct {
	info    hw.DeviceInfo
	format  format.Format
	hca     *hca.HCA
	arena   mmap.Arena
	cqs     map[uint32]*cq // guarded by the HCA's lock
	objects driver.Objects
}

// Open creates a software HCA.
func Open(cfg Config) (hw.Device, error) {
	if err := cfg.Faults.Check(); err != nil {
		return nil, err
	}
	d, err := newDevice(cfg, hca.New(cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler))))
	if err != nil {
		return nil, err
	}
	for name := range strings.SplitSeq(cfg.Name, ",") {
		err := d.addPort(cfg.Capture, func(port *hca.Port) (hca.Link, error) { return d.openLink(port, name) })
		if err != nil {
			return nil, errors.Join(fmt.Errorf("open device %q: %w", name, err), d.Close())
		}
	}
	return d, nil
}

func newDevice(cfg Config, h *hca.HCA) (*device, error) {
	d := &device{format: cmp.Or(cfg.Format, formats[0]), hca: h, cqs: map[uint32]*cq{}}
	const caps = hw.CapUC | hw.CapUD | hw.CapSRQ | hw.CapAtomic | hw.CapInvalidate | hw.CapSQD | hw.CapSpecialQPs
	d.info = hw.DeviceInfo{
		Name:     cfg.Name,
		Format:   d.format.Name(),
		Software: true,
		GUID:     rand.Uint64()&^(1<<56) | 2<<56, // an individual, locally administered EUI-64
		Caps:     caps &^ d.format.Limits().UnsupportedCaps,
		Limits:   hca.Limits,
	}

	h.Faults = cfg.Faults
	h.Admin = format.NewAdmin(d.format, h.Admin)
	checksums, err := h.Admin.SupportsChecksums()
	if err == nil {
		err = h.Admin.Start(checksums)
	}
	if err != nil {
		return nil, fmt.Errorf("start device %q: %w", cfg.Name, err)
	}
	if checksums {
		d.info.Caps |= hw.CapChecksums
	}
	return d, nil
}

// addPort adds a port with the link that open returns.
func (d *device) addPort(capture func(hw.LinkLayer, []byte), open func(*hca.Port) (hca.Link, error)) error {
	if maxPorts := d.format.Limits().Ports; d.info.Ports == maxPorts {
		return fmt.Errorf("%w: a device of the %s format has at most %d ports", hw.ErrLimit, d.info.Format, maxPorts)
	}
	d.hca.Lock()
	defer d.hca.Unlock()
	link, err := d.hca.AddPort(capture, open)
	if err != nil {
		return err
	}
	if _, ok := link.(hca.MulticastLink); ok {
		d.info.Caps |= hw.CapMulticast
	}
	d.info.Ports++
	return nil
}

func (d *device) openLink(port *hca.Port, name string) (hca.Link, error) {
	switch kind, arg, _ := strings.Cut(name, ":"); kind {
	case "shm":
		return shm.Open(port, arg, d.info.GUID+uint64(port.Num-1))
	case "udp":
		return openPacketLink(port, arg, udp.Open)
	case "eth":
		return openPacketLink(port, arg, eth.Open)
	default:
		return nil, fmt.Errorf("%w: use shm, udp:ADDR, udp:IFACE or eth:IFACE", hw.ErrNoDevice)
	}
}

// openPacketLink runs the transport over the medium that open returns.
func openPacketLink[M transport.Medium](port *hca.Port, arg string, open func(*hca.Port, string) (M, error)) (hca.Link, error) {
	medium, err := open(port, arg)
	if err != nil {
		return nil, err
	}
	return transport.NewPort(port, faultinject.WrapMedium(port, medium)), nil
}

func (d *device) Info() hw.DeviceInfo { return d.info }

func (d *device) Port(num int) (hw.PortInfo, error) {
	d.hca.Lock()
	defer d.hca.Unlock()
	link, err := d.hca.Link(num)
	if err != nil {
		return hw.PortInfo{}, err
	}
	return link.Info().Clone(), nil
}

func (d *device) Counters(port int) (hw.Counters, error) {
	d.hca.Lock()
	defer d.hca.Unlock()
	return d.hca.Counters(port)
}

func (d *device) NextEvent() hw.Event {
	var completed *cq
	d.hca.Lock()
	event := d.hca.NextEvent()
	if event.Kind == hw.EventCompletion {
		if completed = d.cqs[event.Num]; completed != nil {
			completed.device.Acknowledge()
		}
	}
	d.hca.Unlock()
	if completed != nil {
		completed.driver.RecordEvent()
	} else if event.Kind == hw.EventNone {
		d.hca.YieldToLockWaiter()
	}
	return event
}

func (d *device) Notify() <-chan struct{} {
	d.hca.Lock()
	defer d.hca.Unlock()
	return d.hca.Notify()
}

func (d *device) Close() error {
	return d.objects.Close(func() error {
		d.hca.Close()
		return d.arena.Close()
	})
}
