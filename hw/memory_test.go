package hw_test

import (
	"math"
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func TestRemoteLimit(t *testing.T) {
	base := hw.Remote{Addr: 1 << 40, RKey: 7}
	for name, c := range map[string]struct {
		remote                        hw.Remote
		expectedOffset, expectedLimit int
	}{
		"unset":                    {base.Add(10), 10, math.MaxInt},
		"zero":                     {base.WithLimit(0), 0, 0},
		"negative":                 {base.WithLimit(-5), 0, 0},
		"largest":                  {base.WithLimit(math.MaxUint32 - 1), 0, math.MaxUint32 - 1},
		"too large":                {base.WithLimit(100).WithLimit(math.MaxUint32), 0, math.MaxInt},
		"Add within":               {base.WithLimit(100).Add(30), 30, 70},
		"Add to the end":           {base.WithLimit(100).Add(100), 100, 0},
		"Add past the end":         {base.WithLimit(100).Add(101), 101, 0},
		"Add backwards":            {base.WithLimit(100).Add(30).Add(-20), 10, 90},
		"Add backwards past 4 GiB": {base.WithLimit(100).Add(-1 << 32), -1 << 32, math.MaxInt},
	} {
		assert.Equal(t, name+": offset, rkey and limit", []int{int(c.remote.Addr - base.Addr), int(c.remote.RKey), c.remote.Limit()}, []int{c.expectedOffset, 7, c.expectedLimit})
	}
}
