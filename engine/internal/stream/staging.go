package stream

import (
	"cmp"
	"context"

	"github.com/dpeng/dpeng/hw"
)

// Unregistered memory is transferred through buffers of the connection's staging pool.
const (
	stagingBufferSize = 512 << 10
	stagingPoolLimit  = 8 << 20
)

// Transfer reads or writes p, which may be any memory, at remote. It returns the number
// of bytes that are known to have been transferred.
func (c *Conn) Transfer(ctx context.Context, op hw.Opcode, p []byte, remote hw.Remote) (n int, err error) {
	c.memoryMu.RLock()
	defer c.memoryMu.RUnlock()
	if err := c.Err(); err != nil || len(p) == 0 {
		return 0, err
	}
	buffer, err := c.stagingPool.Get(ctx, min(len(p), stagingBufferSize))
	if err != nil {
		return 0, cmp.Or(c.Err(), err) // Close also closes the pool.
	}
	for n < len(p) {
		local := buffer.Slice(0, min(len(p)-n, stagingBufferSize))
		if op == hw.OpWrite {
			copy(local.Buf, p[n:])
		}
		if _, err := c.execute(ctx.Done(), Request{Op: op, Local: local, Remote: remote.Add(n), staging: buffer}); err != nil {
			return n, err
		}
		if op == hw.OpRead {
			copy(p[n:], local.Buf)
		}
		n += len(local.Buf)
	}
	return n, c.stagingPool.Put(buffer)
}
