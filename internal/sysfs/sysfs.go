// Package sysfs reads the attributes, ports and counters of the kernel's RDMA devices from
// /sys/class. It needs no cgo, so a build that cannot open those devices can still list them.
package sysfs

import (
	"fmt"
	"io/fs"
	"os"
	"path"
	"strconv"
	"strings"

	"github.com/dpeng/dpeng/hw"
)

// Host is this host's sysfs.
var Host = os.DirFS("/sys")

const (
	devicesDirectory = "class/infiniband"
	nodesDirectory   = "class/infiniband_verbs"
)

// Names lists the devices in sys.
func Names(sys fs.FS) []string { return listDirectory(sys, devicesDirectory) }

// A Device is one kernel device.
type Device struct {
	Name   string
	Driver string // such as "mlx5_core", "mlx4_core" or "rxe"
	GUID   uint64
	IWARP  bool
	Node   string // its file in /dev/infiniband; empty if ib_uverbs is not loaded

	sys fs.FS
}

// Find returns the named device, or [hw.ErrNoDevice].
func Find(sys fs.FS, name string) (*Device, error) {
	d := &Device{Name: name, sys: sys}
	nodeType := d.readAttribute("node_type")
	if nodeType == "" || strings.Contains(name, "/") {
		return nil, hw.ErrNoDevice
	}
	d.IWARP = strings.HasSuffix(nodeType, "RNIC")
	d.GUID, _ = strconv.ParseUint(strings.ReplaceAll(d.readAttribute("node_guid"), ":", ""), 16, 64)
	if d.readAttribute("parent") != "" && !d.IWARP { // Only the software drivers have a parent interface.
		d.Driver = "rxe"
	} else if _, after, ok := strings.Cut(d.readAttribute("device/uevent"), "DRIVER="); ok {
		d.Driver, _, _ = strings.Cut(after, "\n")
	}
	for _, node := range listDirectory(sys, nodesDirectory) {
		if readAttribute(sys, path.Join(nodesDirectory, node, "ibdev")) == name {
			d.Node = node
		}
	}
	return d, nil
}

// MADNode returns the name of a port's umad file in /dev/infiniband, or "" if ib_umad is not
// loaded.
func (d *Device) MADNode(port int) string {
	const dir = "class/infiniband_mad"
	for _, node := range listDirectory(d.sys, dir) {
		if strings.HasPrefix(node, "umad") && readAttribute(d.sys, path.Join(dir, node, "ibdev")) == d.Name && readAttribute(d.sys, path.Join(dir, node, "port")) == strconv.Itoa(port) {
			return node
		}
	}
	return ""
}

// Present reports whether the device's uverbs node still exists. On removal, the kernel
// deletes the node first, and may then wait for the device's users without notifying them.
func (d *Device) Present() bool {
	_, err := fs.Stat(d.sys, path.Join(nodesDirectory, d.Node))
	return !os.IsNotExist(err)
}

// Ports returns the state, link layer, LID and usable GIDs of each port.
func (d *Device) Ports() ([]hw.PortInfo, error) {
	ports := make([]hw.PortInfo, len(listDirectory(d.sys, path.Join(devicesDirectory, d.Name, "ports"))))
	for i := range ports {
		p, dir := &ports[i], fmt.Sprint("ports/", i+1, "/")
		state, _, _ := strings.Cut(d.readAttribute(dir+"state"), ":")
		p.State, p.LinkLayer, p.LID = hw.PortState(parseNumber(state)), hw.InfiniBand, hw.LID(parseNumber(d.readAttribute(dir+"lid")))
		if d.readAttribute(dir+"link_layer") == "Ethernet" {
			p.LinkLayer = hw.Ethernet
		}
		d.readGIDs(p, dir)
		if err := HideForeignGIDs(p); err != nil {
			return nil, err
		}
	}
	return ports, nil
}

func (d *Device) readGIDs(p *hw.PortInfo, dir string) {
	used := 0
	for i := range 256 { // hw.Path.GIDIndex has 8 bits.
		var gid hw.GID
		if gid.UnmarshalText([]byte(d.readAttribute(fmt.Sprint(dir, "gids/", i)))) != nil {
			break
		}
		typ := hw.GIDInfiniBand
		if [8]byte(gid[8:]) == [8]byte{} && (p.LinkLayer == hw.InfiniBand || gid == hw.GID{}) {
			gid = hw.GID{} // On InfiniBand, an unused entry may hold the subnet prefix.
		} else if used = i + 1; p.LinkLayer == hw.Ethernet {
			if typ = hw.GIDRoCEv1; d.readAttribute(fmt.Sprint(dir, "gid_attrs/types/", i)) == "RoCE v2" {
				typ = hw.GIDRoCEv2
			}
		}
		p.GIDs, p.GIDTypes = append(p.GIDs, gid), append(p.GIDTypes, typ)
	}
	p.GIDs, p.GIDTypes = p.GIDs[:used], p.GIDTypes[:used]
}

// Counters returns a port's counters since the device was created. Counters that the driver
// does not provide are zero.
func (d *Device) Counters(port int) (c hw.Counters) {
	for counter, files := range counterFiles(&c) {
		for _, file := range files {
			*counter += parseNumber(d.readAttribute(fmt.Sprint("ports/", port, "/", file)))
		}
	}
	return c
}

// CountersSince returns Counters(port) minus earlier.
func (d *Device) CountersSince(port int, earlier hw.Counters) hw.Counters {
	now := d.Counters(port)
	before := map[string]uint64{}
	for counter, files := range counterFiles(&earlier) {
		before[files[0]] = *counter
	}
	for counter, files := range counterFiles(&now) {
		*counter -= min(*counter, before[files[0]]) // An administrator may have reset the counter.
	}
	return now
}

// counterFiles maps each field of c to its sysfs files: the standard, mlx5 and rxe names.
func counterFiles(c *hw.Counters) map[*uint64][]string {
	return map[*uint64][]string{
		&c.PacketsSent:     {"counters/port_xmit_packets", "hw_counters/sent_pkts"},
		&c.PacketsReceived: {"counters/port_rcv_packets", "hw_counters/rcvd_pkts"},
		&c.Retransmits:     {"hw_counters/roce_adp_retrans", "hw_counters/completer_retry_err"},
		&c.Timeouts:        {"hw_counters/local_ack_timeout_err"},
		&c.Duplicates:      {"hw_counters/duplicate_request"},
		&c.OutOfOrder:      {"hw_counters/out_of_sequence", "hw_counters/out_of_seq_request"},
		&c.RNRNAKs:         {"hw_counters/out_of_buffer", "hw_counters/send_rnr_err"},
		&c.Refused:         {"hw_counters/resp_remote_access_errors"},
		&c.Congestion:      {"hw_counters/rp_cnp_handled"},
		&c.SendFailed:      {"counters/port_xmit_discards", "hw_counters/send_err"},
		&c.Malformed:       {"counters/port_rcv_errors"},
	}
}

func (d *Device) readAttribute(name string) string {
	return readAttribute(d.sys, path.Join(devicesDirectory, d.Name, name))
}

// readAttribute returns the text of an attribute, or "" if it is missing or unreadable.
func readAttribute(sys fs.FS, name string) string {
	text, _ := fs.ReadFile(sys, name)
	return strings.TrimSpace(string(text))
}

func listDirectory(sys fs.FS, dir string) (names []string) {
	entries, _ := fs.ReadDir(sys, dir) // The directory is absent without the RDMA modules.
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

func parseNumber(text string) uint64 {
	n, _ := strconv.ParseUint(text, 0, 64)
	return n
}
