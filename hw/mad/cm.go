package mad

import (
	"fmt"

	"github.com/dpeng/dpeng/hw"
)

// CMVersion is the class version of the connection manager's messages.
const CMVersion = 2

// NewCM returns a connection manager MAD with the transaction ID tid and the given message.
func NewCM(tid uint64, message Payload) *MAD {
	m := New(Header{Class: ClassCM, ClassVersion: CMVersion, Method: Send, TID: tid})
	m.Put(message)
	return m
}

// ParseCM returns the message in m: a [*REQ], [*MRA], [*REJ], [*REP], [*RTU],
// [*DREQ] or [*DREP].
func ParseCM(m *MAD) (Payload, error) {
	h := m.Header()
	if h.Class != ClassCM || h.ClassVersion != CMVersion || h.Method != Send {
		return nil, fmt.Errorf("%w: MAD has class %#x, version %d and method %#x, expected %#x, %d and %#x for a CM message",
			hw.ErrInvalid, h.Class, h.ClassVersion, h.Method, ClassCM, CMVersion, Send)
	}
	var message Payload
	switch h.Attribute {
	case AttrREQ:
		message = new(REQ)
	case AttrMRA:
		message = new(MRA)
	case AttrREJ:
		message = new(REJ)
	case AttrREP:
		message = new(REP)
	case AttrRTU:
		message = new(RTU)
	case AttrDREQ:
		message = new(DREQ)
	case AttrDREP:
		message = new(DREP)
	default:
		return nil, fmt.Errorf("%w: CM attribute ID is %#x, expected %#x to %#x", hw.ErrInvalid, h.Attribute, AttrREQ, AttrDREP)
	}
	m.Read(message)
	return message, nil
}

// The attribute IDs of [ClassCM].
const (
	AttrREQ Attribute = 0x10 + iota
	AttrMRA
	AttrREJ
	AttrREP
	AttrRTU
	AttrDREQ
	AttrDREP
)

// A CommID is the communication ID by which one endpoint identifies a connection.
type CommID uint32

// IDs is the first field of every CM message except REQ. In all messages, "local" refers
// to the sender.
type IDs struct{ Local, Remote CommID }

func (ids *IDs) transcode(c codec) {
	transcodeField(c, &ids.Local, 0, 0, 32)
	transcodeField(c, &ids.Remote, 4, 0, 32)
}

// A Subject identifies the message that an MRA or REJ responds to.
type Subject uint8

// The values of the "message MRAed" and "message REJected" fields.
const (
	SubjectREQ Subject = iota
	SubjectREP
	SubjectOther
)

// An MRA (message receipt acknowledgement) extends the timeout for a response.
type MRA struct {
	IDs
	Subject        Subject
	ServiceTimeout uint8 // exponent: 4.096 µs × 2^n
}

func (*MRA) attributeID() Attribute { return AttrMRA }

func (m *MRA) transcode(c codec) {
	m.IDs.transcode(c)
	transcodeField(c, &m.Subject, 8, 0, 2)
	transcodeField(c, &m.ServiceTimeout, 9, 0, 5)
}

// A REJ rejects or aborts a connection request.
type REJ struct {
	IDs
	Subject     Subject
	Reason      hw.RejectReason
	InfoLength  uint8
	Info        [72]byte // with [hw.RejectTimeout], the sender's GUID
	PrivateData [hw.MaxRejectData]byte
}

func (*REJ) attributeID() Attribute { return AttrREJ }

func (r *REJ) transcode(c codec) {
	r.IDs.transcode(c)
	transcodeField(c, &r.Subject, 8, 0, 2)
	transcodeField(c, &r.InfoLength, 9, 0, 7)
	transcodeField(c, &r.Reason, 10, 0, 16)
	c.transcodeBytes(r.Info[:], 12)
	c.transcodeBytes(r.PrivateData[:], 84)
}

// A REP (reply) accepts a REQ.
type REP struct {
	IDs
	ConnectionParams
	ACKDelay    uint8 // exponent: 4.096 µs × 2^n
	PrivateData [hw.MaxAcceptData]byte
}

func (*REP) attributeID() Attribute { return AttrREP }

func (r *REP) transcode(c codec) {
	r.IDs.transcode(c)
	transcodeField(c, &r.QPN, 12, 0, 24)
	transcodeField(c, &r.PSN, 20, 0, 24)
	transcodeField(c, &r.ResponderResources, 24, 0, 8)
	transcodeField(c, &r.InitiatorDepth, 25, 0, 8)
	transcodeField(c, &r.ACKDelay, 26, 0, 5)
	c.transcodeFlag(&r.FlowControl, 26, 7)
	transcodeField(c, &r.RNRRetries, 27, 0, 3)
	c.transcodeFlag(&r.SRQ, 27, 3)
	transcodeField(c, &r.GUID, 28, 0, 64)
	c.transcodeBytes(r.PrivateData[:], 36)
}

// An RTU (ready to use) acknowledges a REP.
type RTU struct{ IDs }

func (*RTU) attributeID() Attribute { return AttrRTU }

// A DREQ (disconnect request) closes a connection.
type DREQ struct {
	IDs
	RemoteQPN hw.QPN
}

func (*DREQ) attributeID() Attribute { return AttrDREQ }

func (d *DREQ) transcode(c codec) {
	d.IDs.transcode(c)
	transcodeField(c, &d.RemoteQPN, 8, 0, 24)
}

// A DREP (disconnect reply) acknowledges a DREQ.
type DREP struct{ IDs }

func (*DREP) attributeID() Attribute { return AttrDREP }
