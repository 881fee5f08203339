package mpsc_test

import (
	"testing"

	"go.uber.org/goleak"

	"github.com/dpeng/dpeng/internal/mpsc"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestQueueKeepsEachProducersOrder(t *testing.T) {
	const producers, each = 8, 5000
	var q mpsc.Queue[[2]int]
	for producer := range producers {
		go func() {
			for i := range each {
				q.Push(&mpsc.Node[[2]int]{Value: [2]int{producer, i}})
			}
		}()
	}
	var popped [producers]int
	for range producers * each {
		var n *mpsc.Node[[2]int]
		assert.WaitUntil(t, "a node", func() bool { n = q.Pop(); return n != nil })
		if producer, i := n.Value[0], n.Value[1]; i != popped[producer] {
			t.Fatalf("producer %d: node %d was popped, expected %d", producer, i, popped[producer])
		}
		popped[n.Value[0]]++
	}
	assert.Equal(t, "one more", q.Pop(), nil)
}

func TestPoppedNodeCanBePushedAgain(t *testing.T) {
	var q mpsc.Queue[int]
	q.Push(&mpsc.Node[int]{Value: 0})
	q.Push(&mpsc.Node[int]{Value: 1})
	for i := range 6 {
		n := q.Pop()
		assert.Equal(t, "value", n.Value, i%2)
		q.Push(n)
		assert.Equal(t, "HasPending after a Push", q.HasPending(), true)
	}
	assert.Equal(t, "allocations", testing.AllocsPerRun(100, func() { q.Push(q.Pop()) }), 0)
}
