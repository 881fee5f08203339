// Package portagent serves the Get MADs that management tools send to a software port:
// PortCounters, and on InfiniBand also NodeInfo and PortInfo. Each response is built from
// the device's current state, on the poller that delivers the request.
package portagent

import (
	"cmp"
	"encoding/binary"
	"math"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/mad"
	"github.com/dpeng/dpeng/internal/madtransport"
)

const classVersion = 1

type responder struct {
	device    hw.Device
	port      int
	transport madtransport.Transport
}

// Serve registers an agent on every port of device, for the lifetime of mads. Call it
// before mads starts to deliver.
func Serve(device hw.Device, mads madtransport.Device) error {
	for port := 1; port <= device.Info().Ports; port++ {
		info, err := device.Port(port)
		if err != nil {
			return err
		}
		for _, class := range []mad.Class{mad.ClassPerformance, mad.ClassSubnet} {
			if class.IsSubnet() && info.LinkLayer != hw.InfiniBand {
				continue
			}
			r := &responder{device: device, port: port}
			filter := mad.Filter{Class: class, ClassVersion: classVersion, Methods: []mad.Method{mad.Get}}
			if r.transport, err = mads.RegisterMAD(port, filter, r.handleGet); err != nil {
				return err
			}
		}
	}
	return nil
}

func (r *responder) handleGet(request *mad.MAD, from mad.Address) {
	var (
		counters mad.PortCounters
		payload  mad.Payload
		err      error
	)
	switch h := request.Header(); {
	case h.Class == mad.ClassPerformance && h.Attribute == mad.AttrPortCounters:
		request.Read(&counters)
		payload, err = r.getPortCounters(cmp.Or(int(counters.Port), r.port))
	case h.Class == mad.ClassSubnet && h.Attribute == mad.AttrNodeInfo:
		payload, err = r.getNodeInfo()
	case h.Class == mad.ClassSubnet && h.Attribute == mad.AttrPortInfo:
		payload, err = r.getPortInfo(cmp.Or(int(h.Modifier), r.port))
	}

	var response *mad.MAD
	switch {
	case err != nil:
		response = request.Response(mad.StatusBadValue)
	case payload == nil:
		response = request.Response(mad.StatusBadAttribute)
	default:
		response = request.Response(0)
		response.Put(payload)
	}
	_ = r.transport.Send(response, from, mad.Retry{}) // The sender retransmits.
}

func (r *responder) getPortCounters(port int) (mad.Payload, error) {
	c, err := r.device.Counters(port)
	return &mad.PortCounters{
		Port:                uint8(port),
		RcvErrors:           uint16(min(c.BadICRC+c.Malformed, math.MaxUint16)),
		XmitDiscards:        uint16(min(c.SendFailed, math.MaxUint16)),
		RcvConstraintErrors: uint8(min(c.BadPKey, math.MaxUint8)),
		XmitPkts:            uint32(min(c.PacketsSent, math.MaxUint32)),
		RcvPkts:             uint32(min(c.PacketsReceived, math.MaxUint32)),
	}, err
}

func (r *responder) getNodeInfo() (mad.Payload, error) {
	const channelAdapter = 1
	port, err := r.device.Port(r.port)
	if err != nil {
		return nil, err
	}
	device := r.device.Info()
	return &mad.NodeInfo{
		BaseVersion: mad.BaseVersion, ClassVersion: classVersion, NodeType: channelAdapter, Ports: uint8(device.Ports),
		SystemGUID: device.GUID, NodeGUID: device.GUID, PortGUID: binary.BigEndian.Uint64(port.GIDs[0][8:]),
		PKeys: uint16(len(port.PKeys)), LocalPort: uint8(r.port),
	}, nil
}

func (r *responder) getPortInfo(num int) (mad.Payload, error) {
	const disabled, linkUp = 3, 5
	port, err := r.device.Port(num)
	if err != nil {
		return nil, err
	}
	info := &mad.PortInfo{
		LocalPort: uint8(r.port), State: port.State, PhysicalState: linkUp,
		MTU: port.MTU, MaxMTU: port.MTU, GUIDs: uint8(len(port.GIDs)),
	}
	if port.State == hw.PortDown {
		info.PhysicalState = disabled
	}
	if port.LinkLayer == hw.InfiniBand {
		info.GIDPrefix, info.LID = binary.BigEndian.Uint64(port.GIDs[0][:]), port.LID
	}
	return info, nil
}
