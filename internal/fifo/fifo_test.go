package fifo_test

import (
	"math/rand/v2"
	"testing"

	"github.com/dpeng/dpeng/internal/fifo"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func TestQueueKeepsOrderAsItWrapsAndGrows(t *testing.T) {
	var (
		q     fifo.Queue[int]
		model []int
	)
	random := rand.New(rand.NewPCG(1, 1))
	for step := range 5000 {
		if len(model) == 0 || random.IntN(100) < 55 {
			q.Push(step)
			model = append(model, step)
		} else {
			assert.Equal(t, "Pop", q.Pop(), model[0])
			model = model[1:]
		}
		assert.Equal(t, "Len", q.Len(), len(model))
		if len(model) > 0 {
			i := random.IntN(len(model))
			assert.Equal(t, "At", *q.At(i), model[i])
		}
	}
	assert.Equal(t, "allocations", testing.AllocsPerRun(10, func() { q.Push(q.Pop()) }), 0)
}
