package readyset_test

import (
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"

	"github.com/dpeng/dpeng/internal/readyset"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func members(s *readyset.Set) []int { return s.AppendTo(nil) }

func TestReadySetMatchesItsModel(t *testing.T) {
	edges := []int{0, 1, 63, 64, 127, 4095, 4096, 4160, 30_000, readyset.Capacity - 1}
	random := rand.New(rand.NewPCG(1, 1))
	var s readyset.Set
	model := map[int]bool{}
	for range 3000 {
		if i := edges[random.IntN(len(edges))]; random.IntN(3) == 0 {
			s.Add(i)
			model[i] = true
		} else {
			s.Remove(i)
			delete(model, i)
		}
		assert.Equal(t, "members", members(&s), slices.Sorted(maps.Keys(model)))
	}
}

// Both indexes share summary bits, which the removal of one must not leave cleared.
func TestConcurrentRemoveKeepsOtherMembers(t *testing.T) {
	for _, neighbour := range []int{1, 64} {
		var s readyset.Set
		for range 1000 {
			var wg sync.WaitGroup
			for _, i := range []int{0, neighbour} {
				wg.Go(func() {
					for range 20 {
						s.Remove(i)
						s.Add(i)
					}
					s.Remove(0)
				})
			}
			wg.Wait()
			assert.Equal(t, "members", members(&s), []int{neighbour})
		}
	}
}
