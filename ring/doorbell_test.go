package ring_test

import (
	"bytes"
	"encoding/binary"
	"testing"

	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/ring"
)

func TestDoorbells(t *testing.T) {
	const value = 0x0102030405060708
	page := bytes.Repeat([]byte{0xff}, 32)
	expected := bytes.Clone(page)
	binary.NativeEndian.PutUint64(expected[8:], value)
	doorbell := ring.NewMappedDoorbell(page[8:])
	doorbell.Ring(value)
	doorbell.Acquire()
	assert.Equal(t, "the register and its neighbours", page, expected)

	var arguments []uint64
	ring.NewSoftwareDoorbell(func(v uint64) { arguments = append(arguments, v) }).Ring(value)
	assert.Equal(t, "handler arguments", arguments, []uint64{value})
}
