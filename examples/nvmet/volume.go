package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"sync"

	"go.uber.org/atomic"
	"golang.org/x/sys/unix"
)

// executeIO executes an I/O command.
func (q *queue) executeIO(ctrl *controller, c *command) status {
	op, v := c.opcode(), q.volume
	first, count, forced := c.qword(10), uint64(uint16(c.dword(12)))+1, c.dword(12)&(1<<30) != 0
	switch {
	case op != opFlush && op != opWrite && op != opRead:
		return invalidOpcode
	case c.namespace() != namespaceID && (op != opFlush || c.namespace() != allNamespaces):
		return invalidNS
	case op == opFlush:
		return v.flush()
	case first >= v.blocks || count > v.blocks-first:
		return lbaOutOfRange
	case count*blockSize != uint64(len(c.data)):
		return badSGLLength
	}

	var s status
	if op == opRead {
		s, c.returnsData = v.read(c.data, first), true
	} else {
		s, forced = v.write(q.ctx, c.data, first), forced || ctrl.writeThrough.Load()
	}
	if s == success && forced { // FUA. On a read, it makes the data that was read durable.
		return v.flush()
	}
	return s
}

// A volume is the file that backs the namespace. It is accessed with pread and pwrite, never
// mapped, so truncating it fails reads instead of raising SIGBUS. Its two locks are never held
// together.
type volume struct {
	file     *os.File
	blocks   uint64
	log      *slog.Logger
	datasync func() error

	writing sync.RWMutex // read-locked by each write; see waitForWrites
	// syncing serializes fdatasync calls, because the kernel reports a failure to only one
	// caller.
	syncing sync.Mutex
	syncs   atomic.Uint64 // fdatasync calls started
	failed  atomic.Bool

	reads, writes, blocksRead, blocksWritten atomic.Uint64
}

// openVolume opens the named file. If size is positive, it creates or grows the file as
// needed.
func openVolume(name string, size int64, log *slog.Logger) (*volume, error) {
	flags := os.O_RDWR
	if size > 0 {
		flags |= os.O_CREATE
	}
	file, err := os.OpenFile(name, flags, 0o600)
	if errors.Is(err, os.ErrNotExist) && size == 0 {
		return nil, fmt.Errorf("%w: set --size to create it", err)
	} else if err != nil {
		return nil, err
	}
	if size, err = lockAndGrow(file, size); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	fd := int(file.Fd())
	return &volume{file: file, blocks: uint64(size / blockSize), log: log, datasync: func() error { return unix.Fdatasync(fd) }}, nil
}

// lockAndGrow locks file, grows it to at least size bytes, syncs it, and returns its size.
func lockAndGrow(file *os.File, size int64) (int64, error) {
	if err := unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		return 0, fmt.Errorf("lock %s, which another target may be serving: %w", file.Name(), err)
	}
	currentSize, err := file.Seek(0, io.SeekEnd)
	if err == nil && currentSize < size {
		currentSize, err = size, file.Truncate(size)
	}
	if err != nil {
		return 0, err
	}
	if currentSize < blockSize {
		return 0, fmt.Errorf("%s has %d bytes, expected at least %d: set --size", file.Name(), currentSize, blockSize)
	}
	dir, err := os.Open(filepath.Dir(file.Name()))
	if err != nil {
		return 0, err
	}
	return currentSize, errors.Join(file.Sync(), dir.Sync(), dir.Close())
}

func (v *volume) read(p []byte, block uint64) status {
	if _, err := v.file.ReadAt(p, int64(block*blockSize)); err != nil {
		v.log.Error("read failed", "block", block, "error", err)
		return readError
	}
	v.reads.Inc()
	v.blocksRead.Add(uint64(len(p) / blockSize))
	return success
}

// write writes p at block, unless queue, the context of the command's queue, is canceled.
func (v *volume) write(queue context.Context, p []byte, block uint64) status {
	v.writing.RLock()
	defer v.writing.RUnlock()
	if queue.Err() != nil {
		return queueDeleted
	}
	if _, err := v.file.WriteAt(p, int64(block*blockSize)); err != nil {
		v.log.Error("write failed", "block", block, "error", err)
		if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) {
			return capacityFull
		}
		return writeFault
	}
	v.writes.Inc()
	v.blocksWritten.Add(uint64(len(p) / blockSize))
	return success
}

// waitForWrites waits for the writes in progress. Afterwards, no canceled queue can modify the
// file.
func (v *volume) waitForWrites() {
	v.writing.Lock()
	defer v.writing.Unlock()
}

// flush makes every completed write durable. Concurrent flushes share one fdatasync. After one
// failure, all later flushes fail: the kernel may have dropped the dirty pages, and a later
// fdatasync would succeed without writing them.
func (v *volume) flush() status {
	before := v.syncs.Load()
	v.syncing.Lock()
	defer v.syncing.Unlock()
	if !v.failed.Load() && v.syncs.Load() == before {
		v.syncs.Inc()
		if err := v.datasync(); err != nil {
			v.log.Error("fdatasync failed; every later flush will fail", "error", err)
			v.failed.Store(true)
		}
	}
	if v.failed.Load() {
		return writeFault
	}
	return success
}

// healthLog returns the SMART log page.
func (v *volume) healthLog() []byte {
	const degraded, blocksPerUnit = 1 << 2, 1000
	log := make([]byte, 512)
	if v.failed.Load() {
		log[0] = degraded
	}
	log[3] = 100 // percent of spare capacity
	le.PutUint64(log[32:], (v.blocksRead.Load()+blocksPerUnit-1)/blocksPerUnit)
	le.PutUint64(log[48:], (v.blocksWritten.Load()+blocksPerUnit-1)/blocksPerUnit)
	le.PutUint64(log[64:], v.reads.Load())
	le.PutUint64(log[80:], v.writes.Load())
	return log
}

func (v *volume) close() (err error) {
	if v.flush() != success {
		err = fmt.Errorf("%s may have lost writes: fdatasync failed", v.file.Name())
	}
	return errors.Join(err, v.file.Close())
}
