// Package mmap provides page-aligned memory outside the Go heap: an [Arena] for the
// process's own rings, and a [Segment] that other processes can map.
package mmap

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// A Segment is memory that processes can share: a mapped memfd. Its size is sealed, so no
// process can make another's accesses fault. It uses no space in /dev/shm.
type Segment struct {
	mem  []byte
	file *os.File // nil if the segment came from another process
}

// Sharing says what other processes may do with a segment.
type Sharing bool

// The kinds of sharing.
const (
	ReadOnly Sharing = false
	Writable Sharing = true
)

// NewSegment creates size zeroed bytes, which /proc/PID/maps shows under name.
// The caller can write them; sharing limits everyone else.
func NewSegment(name string, size int, sharing Sharing) (*Segment, error) {
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, fmt.Errorf("create shared memory: %w", err)
	}
	s := &Segment{file: os.NewFile(uintptr(fd), name)}
	seals := unix.F_SEAL_SHRINK | unix.F_SEAL_GROW | unix.F_SEAL_SEAL
	if sharing == ReadOnly {
		seals |= unix.F_SEAL_FUTURE_WRITE // It does not affect the mapping created below.
	}
	err = unix.Ftruncate(fd, int64(size))
	if err == nil {
		s.mem, err = mapShared(fd, size, Writable)
	}
	if err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("create %d bytes of shared memory: %w", size, err), s.Close())
	}
	return s, nil
}

// MapSegment maps the first size bytes of another process's segment. The caller
// keeps fd and may close it at once.
func MapSegment(fd, size int, sharing Sharing) (*Segment, error) {
	seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	if err != nil || seals&unix.F_SEAL_SHRINK == 0 {
		return nil, errors.New("map shared memory: not a sealed memfd")
	}
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return nil, fmt.Errorf("map shared memory: %w", err)
	}
	if size <= 0 || int64(size) > stat.Size {
		return nil, fmt.Errorf("map shared memory: it has %d bytes, not %d", stat.Size, size)
	}
	mem, err := mapShared(fd, size, sharing)
	if err != nil {
		return nil, fmt.Errorf("map %d bytes of shared memory: %w", size, err)
	}
	return &Segment{mem: mem}, nil
}

func mapShared(fd, size int, sharing Sharing) ([]byte, error) {
	prot := unix.PROT_READ
	if sharing == Writable {
		prot |= unix.PROT_WRITE
	}
	return mapAligned(fd, size, prot)
}

// Bytes returns the memory, which is valid until Close.
func (s *Segment) Bytes() []byte { return s.mem }

// File returns the descriptor to pass to another process. It belongs to s.
func (s *Segment) File() *os.File { return s.file }

// Close unmaps the segment. Other processes keep their mappings.
func (s *Segment) Close() error {
	var err error
	if s.mem != nil {
		err, s.mem = unmap(s.mem), nil
	}
	if s.file != nil {
		err = errors.Join(err, s.file.Close())
	}
	return err
}
