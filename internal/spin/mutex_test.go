package spin_test

import (
	"runtime"
	"sync"
	"testing"

	"github.com/dpeng/dpeng/internal/spin"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// Only the mutex guards count, so the race detector reports two concurrent holders.
func TestMutexProvidesMutualExclusion(t *testing.T) {
	const contenders, each = 4, 2000
	var (
		mutex spin.Mutex
		count int
		wg    sync.WaitGroup
	)
	for range contenders {
		wg.Go(func() {
			for i := range each {
				mutex.Lock()
				was := count
				if i%100 == 0 {
					runtime.Gosched()
				}
				count = was + 1
				mutex.Unlock()
			}
		})
	}
	wg.Wait()
	assert.Equal(t, "count", count, contenders*each)
}
