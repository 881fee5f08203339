package sysfs

import (
	"errors"
	"fmt"
	"net"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/ibproto"
)

// HideForeignGIDs zeroes the GIDs of an Ethernet port that belong to other network namespaces.
// Containers that share an adapter share its GID table.
func HideForeignGIDs(p *hw.PortInfo) error {
	if p.LinkLayer != hw.Ethernet {
		return nil
	}
	interfaces, errLinks := net.Interfaces()
	addrs, errAddrs := net.InterfaceAddrs()
	if err := errors.Join(errLinks, errAddrs); err != nil {
		return fmt.Errorf("list this namespace's addresses: %w", err)
	}
	localGIDs := map[hw.GID]bool{}
	for _, iface := range interfaces {
		if len(iface.HardwareAddr) == len(hw.MAC{}) {
			localGIDs[ibproto.LinkLocalGID(hw.MAC(iface.HardwareAddr))] = true // A port has this GID even if IPv6 is disabled.
		}
	}
	for _, addr := range addrs {
		if prefix, ok := addr.(*net.IPNet); ok {
			localGIDs[hw.GID(prefix.IP.To16())] = true
		}
	}
	for i, gid := range p.GIDs {
		if !localGIDs[gid] {
			p.GIDs[i] = hw.GID{}
		}
	}
	return nil
}

// Interface returns the name of the network interface of a GID of an Ethernet port.
func (d *Device) Interface(port, gidIndex int) string {
	return d.readAttribute(fmt.Sprint("ports/", port, "/gid_attrs/ndevs/", gidIndex))
}
