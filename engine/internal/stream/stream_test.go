package stream

import (
	"testing"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
)

func TestMain(m *testing.M) { enginetest.Main(m) }

func FuzzHandshakeData(f *testing.F) {
	f.Add(handshakeData{MinWindow, hw.Remote{Addr: 1, RKey: 2}}.encode(Stream))
	f.Fuzz(func(t *testing.T, data []byte) {
		if h, ok := decodeHandshakeData(Stream, data); ok {
			encoded := h.encode(Stream)
			assert.Equal(t, "the window is valid", isValidWindow(h.window), true)
			assert.Equal(t, "re-encoded data", encoded, data[:len(encoded)])
		}
	})
}

// The peer is an engine.Conn that sends valid handshake data and then violates the
// protocol.
func TestProtocolViolationEndsConnection(t *testing.T) {
	write := func(n int, flags controlMessage) hw.SendWR {
		return hw.SendWR{Op: hw.OpWriteImm, Imm: uint32(flags), Operand: uint64(n)}
	}
	for name, wrs := range map[string][]hw.SendWR{
		"no immediate":        {{Op: hw.OpSend}},
		"window overrun":      {write(1, 0), write(MinWindow, 0)},
		"bytes after the EOF": {write(0, flagEOF), write(1, 0)},
		"frees unsent bytes":  {write(0, 1)},
		"too many credits":    {write(0, flagRefill)},
		"oversized message":   {write(headerSize, 0)},
	} {
		t.Run(name, func(t *testing.T) {
			e := enginetest.Open(t, engine.Config{})
			l := assert.Must(Listen(e, ":0", Messages, Config{}))(t)
			mr := assert.Must(e.Alloc(MinWindow, hw.FullAccess))(t)
			mr.Bytes()[0] = 0xff
			dialed := enginetest.DialAsync(t, e, enginetest.FormatAddress(t, e, l.Addr().Port()),
				engine.ConnConfig{PrivateData: handshakeData{MinWindow, mr.Remote()}.encode(Messages)})
			c := assert.Must(l.Accept(t.Context()))(t)
			peer := assert.Receive(t, "the dial", dialed)
			assert.OK(t, peer.Err)

			handshake, _ := decodeHandshakeData(Messages, peer.Conn.Peer().PrivateData)
			for i := range wrs {
				wrs[i].Remote, wrs[i].SGL = handshake.ring, []hw.SGE{mr.SGE(0, int(wrs[i].Operand))}
			}
			assert.Must(peer.Conn.PostSend(wrs))(t)
			if len(wrs) == 1 {
				assert.Error(t, assert.Err(c.Recv(nil, nil)), ErrProtocol, "")
			}
			assert.Receive(t, "the peer's disconnection", peer.Conn.Done())
			assert.Error(t, c.Err(), ErrProtocol, "")
			assert.OK(t, c.Close())
		})
	}
}
