package mad

import "github.com/dpeng/dpeng/hw"

// The attribute IDs of [NodeInfo], [PortInfo] and [PortCounters].
const (
	AttrNodeInfo     Attribute = 0x11
	AttrPortInfo     Attribute = 0x15
	AttrPortCounters Attribute = 0x12
)

// attributeOffset is the offset of the attribute in [MAD.Data], for the subnet and
// performance management classes.
const attributeOffset = 40

// NodeInfo is the [ClassSubnet] attribute that describes an adapter.
type NodeInfo struct {
	BaseVersion, ClassVersion      uint8
	NodeType                       uint8 // 1 for a channel adapter
	Ports                          uint8
	SystemGUID, NodeGUID, PortGUID uint64
	PKeys                          uint16 // size of a port's P_Key table
	LocalPort                      uint8  // the port that received the request
}

func (*NodeInfo) attributeID() Attribute { return AttrNodeInfo }

func (n *NodeInfo) transcode(c codec) {
	c = c.atOffset(attributeOffset)
	transcodeField(c, &n.BaseVersion, 0, 0, 8)
	transcodeField(c, &n.ClassVersion, 1, 0, 8)
	transcodeField(c, &n.NodeType, 2, 0, 8)
	transcodeField(c, &n.Ports, 3, 0, 8)
	transcodeField(c, &n.SystemGUID, 4, 0, 64)
	transcodeField(c, &n.NodeGUID, 12, 0, 64)
	transcodeField(c, &n.PortGUID, 20, 0, 64)
	transcodeField(c, &n.PKeys, 28, 0, 16)
	transcodeField(c, &n.LocalPort, 36, 0, 8)
}

// PortInfo is the [ClassSubnet] attribute that describes the port numbered
// [Header.Modifier], or for 0, the port that received the request.
type PortInfo struct {
	GIDPrefix     uint64
	LID           hw.LID
	LocalPort     uint8 // the port that received the request
	State         hw.PortState
	PhysicalState uint8 // 2 polling, 3 disabled, 5 link up
	MTU, MaxMTU   hw.MTU
	GUIDs         uint8 // size of the GUID table
}

func (*PortInfo) attributeID() Attribute { return AttrPortInfo }

func (p *PortInfo) transcode(c codec) {
	c = c.atOffset(attributeOffset)
	transcodeField(c, &p.GIDPrefix, 8, 0, 64)
	transcodeField(c, &p.LID, 16, 0, 16)
	transcodeField(c, &p.LocalPort, 28, 0, 8)
	transcodeField(c, &p.State, 32, 4, 4)
	transcodeField(c, &p.PhysicalState, 33, 0, 4)
	c.transcodeMTU(&p.MTU, 36, 0)
	c.transcodeMTU(&p.MaxMTU, 41, 4)
	transcodeField(c, &p.GUIDs, 50, 0, 8)
}

// PortCounters is the [ClassPerformance] attribute with the counters of a port. Each
// counter saturates at its maximum.
type PortCounters struct {
	Port                uint8 // selects the port; also set in the request
	RcvErrors           uint16
	XmitDiscards        uint16
	RcvConstraintErrors uint8
	XmitData, RcvData   uint32 // in 4-byte words
	XmitPkts, RcvPkts   uint32
}

func (*PortCounters) attributeID() Attribute { return AttrPortCounters }

func (p *PortCounters) transcode(c codec) {
	c = c.atOffset(attributeOffset)
	transcodeField(c, &p.Port, 1, 0, 8)
	transcodeField(c, &p.RcvErrors, 8, 0, 16)
	transcodeField(c, &p.XmitDiscards, 14, 0, 16)
	transcodeField(c, &p.RcvConstraintErrors, 17, 0, 8)
	transcodeField(c, &p.XmitData, 24, 0, 32)
	transcodeField(c, &p.RcvData, 28, 0, 32)
	transcodeField(c, &p.XmitPkts, 32, 0, 32)
	transcodeField(c, &p.RcvPkts, 36, 0, 32)
}
