package soft

import (
	"fmt"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/internal/format/mlx4"
	"github.com/dpeng/dpeng/hw/internal/format/mlx5"
	"github.com/dpeng/dpeng/hw/internal/format/mthca"
	"github.com/dpeng/dpeng/internal/memutil"
	"github.com/dpeng/dpeng/ring"
)

var formats = [...]format.Format{mlx5.Format{}, mlx4.Format{}, mthca.Format{}}

// Formats lists the names of the ring formats, the default first.
func Formats() (names []string) {
	for _, f := range formats {
		names = append(names, f.Name())
	}
	return names
}

// FormatNamed returns one of [Formats], and for an empty name the default.
func FormatNamed(name string) (format.Format, error) {
	for _, f := range formats {
		if name == f.Name() || name == "" {
			return f, nil
		}
	}
	return nil, fmt.Errorf("%w: the ring format is %.40q, expected one of %v", hw.ErrInvalid, name, Formats())
}

// newRings allocates one block that holds each ring at its Offset, followed by one cache
// line per ring for its doorbell record. It returns the block, for Arena.Free.
func (d *device) newRings(rings ...*format.Ring) ([]byte, error) {
	var size int
	for _, r := range rings {
		size = max(size, memutil.AlignUp(r.Offset+r.Size(), ring.CacheLine))
	}
	block, err := d.arena.Alloc(size + len(rings)*ring.CacheLine)
	if err != nil {
		return nil, err
	}
	for i, r := range rings {
		r.Buf, r.Record = block[r.Offset:][:r.Size()], block[size+i*ring.CacheLine:][:format.RecordSize]
	}
	return block, nil
}
