package capture

import (
	"bytes"
	"errors"
	"io"
	"sync"
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func TestWriterAcceptsBothLinkLayersConcurrently(t *testing.T) {
	const framesPerWriter = 200
	var (
		file    bytes.Buffer
		writers sync.WaitGroup
	)
	w := NewWriter(&file)
	for _, e := range []wire.Envelope{local, ipv4, local, ipv6} {
		frame := packSend(t, e, 33)
		writers.Go(func() {
			for range framesPerWriter {
				_ = w.Write(epoch, e.Framing.LinkLayer(), frame) // Close reports it.
			}
		})
	}
	writers.Wait()
	assert.OK(t, w.Close())

	counts := map[wire.CRCs]int{}
	for _, p := range mustReadPackets(t, file.Bytes()) {
		counts[p.CRCs]++
		assert.Equal(t, "time", p.Time, epoch)
	}
	assert.Equal(t, "Ethernet", counts[wire.CRCs{ICRC: wire.CRCGood}], 2*framesPerWriter)
	assert.Equal(t, "InfiniBand", counts[wire.CRCs{ICRC: wire.CRCGood, VCRC: wire.CRCGood}], 2*framesPerWriter)
}

func TestWriterWithoutFramesWritesValidFile(t *testing.T) {
	assert.Equal(t, "packets", len(mustReadPackets(t, writePcapng(t))), 0)
}

func TestWriterRetainsFirstError(t *testing.T) {
	r, broken := io.Pipe()
	assert.OK(t, r.Close())
	w := NewWriter(broken)
	_ = w.Write(epoch, hw.Ethernet, packSend(t, ipv4, 4096))
	assert.Equal(t, "Close on a broken pipe", w.Close(), io.ErrClosedPipe)

	w = NewWriter(io.Discard)
	assert.Equal(t, "no link layer", errors.Is(w.Write(epoch, 0, nil), hw.ErrInvalid), true)

	w = NewWriter(io.Discard)
	assert.OK(t, errors.Join(w.Close(), w.Close()))
	assert.Equal(t, "Write after Close", w.Write(epoch, hw.Ethernet, nil), hw.ErrClosed)
}
