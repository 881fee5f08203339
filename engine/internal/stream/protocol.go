package stream

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math/bits"

	"github.com/dpeng/dpeng/hw"
)

// A Protocol is the framing of a connection's bytes. Both ends must use the same.
type Protocol string

// The protocols. Each value includes a version, and prefixes the handshake's private data.
const (
	Stream   Protocol = "dpeng/s1" // unframed bytes
	Messages Protocol = "dpeng/m1" // length-prefixed messages
)

// The range of Config.Window.
const (
	MinWindow = 4 << 10
	MaxWindow = 128 << 20
)

// ErrProtocol means that the peer uses another protocol, or violated this one.
var ErrProtocol = errors.New("the peer does not follow this protocol")

// handshakeData is the private data of both the REQ and the REP.
type handshakeData struct {
	window int
	ring   hw.Remote // the sender's receive ring
}

func isValidWindow(n int) bool {
	return n >= MinWindow && n <= MaxWindow && bits.OnesCount(uint(n)) == 1
}

func (h handshakeData) encode(p Protocol) []byte {
	b := binary.BigEndian.AppendUint64([]byte(p), h.ring.Addr)
	b = binary.BigEndian.AppendUint32(b, uint32(h.ring.RKey))
	return binary.BigEndian.AppendUint32(b, uint32(h.window))
}

func decodeHandshakeData(p Protocol, b []byte) (h handshakeData, ok bool) {
	b, ok = bytes.CutPrefix(b, []byte(p))
	if !ok || len(b) < 16 {
		return h, false
	}
	h.ring = hw.Remote{Addr: binary.BigEndian.Uint64(b), RKey: hw.Key(binary.BigEndian.Uint32(b[8:]))}
	h.window = int(binary.BigEndian.Uint32(b[12:]))
	return h, isValidWindow(h.window)
}

// A controlMessage is the immediate of each write to the peer's ring, and of the empty
// send that replaces the write when there are no bytes to send. It holds two flags and a
// window update: the bytes consumed since the previous message.
type controlMessage uint32

const (
	flagEOF        controlMessage = 1 << 31 // no bytes follow
	flagRefill     controlMessage = 1 << 30 // the sender has posted another refillSize receives
	freedBytesMask controlMessage = flagRefill - 1
)

// Each control message consumes one of the peer's receives. An end starts with recvDepth
// credits, and regains refillSize of them with each flagRefill. Only a message with
// flagRefill may use the last credit, so both ends cannot run out at once.
const (
	recvDepth  = 64
	refillSize = recvDepth / 2
)

// headerSize is the size of a message's length prefix.
const headerSize = 4
