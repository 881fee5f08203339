package main

import (
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strings"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire"
)

// portEntry is the description of a port that "dpeng devices" prints.
type portEntry struct {
	Port             int      `json:"port"`
	State            string   `json:"state"`
	Error            string   `json:"error,omitempty"` // why it cannot be used
	LinkLayer        string   `json:"link_layer"`
	MTU              hw.MTU   `json:"mtu,omitzero"`
	LID              hw.LID   `json:"lid,omitzero"`
	UDPPort          uint16   `json:"udp_port,omitzero"`
	GIDs             []hw.GID `json:"gids"`
	GIDTypes         []string `json:"gid_types,omitempty"`
	DefaultGIDIndex  int      `json:"default_gid_index"`
	DefaultGIDReason string   `json:"default_gid_reason,omitempty"`
}

func newPortEntry(portNumber int, p *hw.PortInfo) portEntry {
	entry := portEntry{Port: portNumber, State: p.State.String(), LinkLayer: p.LinkLayer.String(), MTU: p.MTU, LID: p.LID, GIDs: p.GIDs}
	if p.LinkLayer == hw.Ethernet {
		entry.LID, entry.UDPPort = 0, uint16(p.LID)
	}
	for _, typ := range p.GIDTypes {
		entry.GIDTypes = append(entry.GIDTypes, typ.String())
	}
	var err error
	if entry.DefaultGIDIndex, err = p.ChooseGID(netip.Addr{}); err != nil {
		entry.Error = err.Error()
	} else if p.GIDTypes != nil {
		entry.DefaultGIDReason = explainGIDChoice(p, entry.DefaultGIDIndex)
	}
	return entry
}

// explainGIDChoice lists the preference rules that ranked the GID at index chosen above
// the other GIDs of a kernel device's port.
func explainGIDChoice(p *hw.PortInfo, chosen int) string {
	var reasons []string
	best := wire.AddrOf(p.GIDs[chosen])
	for i, gid := range p.GIDs {
		reason := "the lowest index"
		switch other := wire.AddrOf(gid); {
		case i == chosen || other.IsUnspecified():
			continue
		case p.LinkLayer == hw.InfiniBand:
		case other.IsLinkLocalUnicast() != best.IsLinkLocalUnicast():
			reason = "routable before link-local"
		case p.GIDTypes[i] != p.GIDTypes[chosen]:
			reason = "RoCEv2 before RoCEv1"
		case other.Is4() != best.Is4():
			reason = "IPv4 unless the peer has IPv6"
		}
		if !slices.Contains(reasons, reason) {
			reasons = append(reasons, reason)
		}
	}
	if reasons == nil {
		return "the only one in this network namespace"
	}
	return strings.Join(reasons, ", ")
}

// checkPortUsable creates an address handle from the port to itself, which makes the
// device validate the path without sending a packet.
func checkPortUsable(device hw.Device, entry *portEntry, port *hw.PortInfo) error {
	self := hw.Endpoint{LinkLayer: port.LinkLayer, LID: port.LID, GIDIndex: uint8(entry.DefaultGIDIndex)}
	if entry.Error == "" {
		self.GID = port.GIDs[entry.DefaultGIDIndex]
	} else if port.State == hw.PortActive {
		return nil // entry.Error already reports the only problem, a missing GID.
	}
	pd, err := device.NewPD()
	if err != nil {
		return err
	}
	_, err = pd.NewAH(entry.Port, self.PathTo(self)) // Closing the device releases the PD and the AH.
	return err
}

// formatAttributes returns the port's state and link layer, and its MTU, LID and UDP
// port where it has them.
func (p *portEntry) formatAttributes() string {
	text := p.State + ", " + p.LinkLayer
	if p.MTU != 0 {
		text += fmt.Sprintf(", MTU %d", p.MTU)
	}
	if p.LID != 0 {
		text += fmt.Sprintf(", LID %d", p.LID)
	}
	if p.UDPPort != 0 {
		text += fmt.Sprintf(", UDP port %d", p.UDPPort)
	}
	return text
}

func (p *portEntry) printDetails(w io.Writer) {
	fmt.Fprintf(w, "  port %d\t%s\n", p.Port, p.formatAttributes())
	if p.Error != "" {
		fmt.Fprintf(w, "    cannot be used\t%s\n", p.Error)
	}
	for i, gid := range p.GIDs {
		if gid == (hw.GID{}) { // an unused GID table entry
			continue
		}
		fmt.Fprintf(w, "    GID %d\t%v", i, gid)
		if p.GIDTypes != nil && p.LinkLayer == hw.Ethernet.String() {
			fmt.Fprintf(w, ", %s", p.GIDTypes[i])
		}
		if i == p.DefaultGIDIndex {
			fmt.Fprintf(w, " (%s)", strings.TrimSuffix("default: "+p.DefaultGIDReason, ": "))
		}
		fmt.Fprintln(w)
	}
}
