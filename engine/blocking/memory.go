package blocking

import (
	"context"
	"fmt"
	"io"

	"github.com/dpeng/dpeng/hw"
)

// A Memory is a peer's region as an [io.ReaderAt] and [io.WriterAt]. Its methods accept
// unregistered buffers, which they copy through registered ones, and check offsets against
// the region's length. A long call is split into several requests.
type Memory struct {
	ctx    context.Context
	conn   *Conn
	region Region
}

// Memory returns an accessor for the peer's region r. ctx applies to all its calls.
func (c *Conn) Memory(ctx context.Context, r Region) *Memory { return &Memory{ctx, c, r} }

// Size returns the region's length.
func (m *Memory) Size() int64 { return m.region.Len }

// ReadAt implements [io.ReaderAt].
func (m *Memory) ReadAt(p []byte, off int64) (int, error) {
	switch {
	case off < 0:
		return 0, fmt.Errorf("%w: read at offset %d, expected 0 or more", hw.ErrInvalid, off)
	case off >= m.region.Len:
		return 0, io.EOF
	}
	n, err := m.transfer(hw.OpRead, p[:min(int64(len(p)), m.region.Len-off)], off)
	if err == nil && n < len(p) {
		err = io.EOF
	}
	return n, err
}

// WriteAt implements [io.WriterAt]. If p does not fit, it writes nothing.
func (m *Memory) WriteAt(p []byte, off int64) (int, error) {
	if off < 0 || off > m.region.Len || int64(len(p)) > m.region.Len-off {
		return 0, fmt.Errorf("%w: write of %d bytes at offset %d, but the region has %d bytes", hw.ErrInvalid, len(p), off, m.region.Len)
	}
	return m.transfer(hw.OpWrite, p, off)
}

func (m *Memory) transfer(op hw.Opcode, p []byte, offset int64) (int, error) {
	n, err := m.conn.inner.Transfer(m.ctx, op, p, m.region.Add(int(offset)))
	return n, translateError(m.ctx, err)
}
