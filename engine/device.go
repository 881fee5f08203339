package engine

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/soft"
	"github.com/dpeng/dpeng/hw/verbs"
	"github.com/dpeng/dpeng/internal/sysfs"
)

// Devices lists the names of the devices that this host offers: the kernel's, the
// software HCAs that need no address, then udp on each interface and eth on each
// Ethernet interface. A listed device may still fail to open.
func Devices() []string {
	const macSize = 6
	var udp, eth []string
	interfaces, _ := net.Interfaces() // Opening "udp" reports the same error.
	for _, iface := range interfaces {
		udp = append(udp, "udp:"+iface.Name)
		if len(iface.HardwareAddr) == macSize {
			eth = append(eth, "eth:"+iface.Name)
		}
	}
	return slices.Concat(sysfs.Names(sysfs.Host), soft.Names(), udp, eth)
}

// OpenDevice opens the device that cfg names with no actors or pollers, for a
// program that posts and polls through package hw itself.
func OpenDevice(cfg Config) (hw.Device, error) {
	cfg, err := cfg.withDefaults()
	if err != nil {
		return nil, err
	}
	kernelNames := sysfs.Names(sysfs.Host)
	if slices.Contains(kernelNames, cfg.Device) {
		return openKernelDevice(cfg)
	}
	format, err := soft.FormatNamed(cfg.Format)
	if err != nil {
		return nil, err
	}
	device, err := soft.Open(soft.Config{Name: cfg.Device, Format: format, Capture: cfg.Capture, Faults: cfg.Faults, Logger: cfg.Logger})
	if errors.Is(err, hw.ErrNoDevice) && len(kernelNames) > 0 {
		err = fmt.Errorf("%w; the kernel has %s", err, strings.Join(kernelNames, ", "))
	}
	return device, err
}

func openKernelDevice(cfg Config) (hw.Device, error) {
	switch {
	case cfg.Format != "":
		return nil, fmt.Errorf("%w: Format is %q, but %s has a fixed ring format: only the software HCA supports Format", hw.ErrInvalid, cfg.Format, cfg.Device)
	case cfg.Capture != nil:
		return nil, fmt.Errorf("%w: Capture is set, but the frames of %s bypass dpeng: capture them with tcpdump", hw.ErrInvalid, cfg.Device)
	case cfg.Faults.Any():
		return nil, fmt.Errorf("%w: Faults is set, but %s is a kernel device: only the software HCA supports fault injection", hw.ErrInvalid, cfg.Device)
	}
	return verbs.Open(verbs.Config{Name: cfg.Device, Direct: cfg.Direct, Logger: cfg.Logger})
}

// Counters returns a port's counters. Port numbers start at 1.
func (e *Engine) Counters(port int) (hw.Counters, error) { return e.device.Counters(port) }
