package engine_test

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"
	"go.uber.org/atomic"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
)

// generateGarbage allocates as fast as it can, with 64 MiB live, until the benchmark ends.
func generateGarbage(b *testing.B) {
	var done sync.WaitGroup
	done.Go(func() {
		live := make([][]*int, 1<<16)
		for i := 0; b.Context().Err() == nil; i++ {
			live[i%len(live)] = make([]*int, 128)
		}
	})
	b.Cleanup(done.Wait)
}

// BenchmarkTail times each half of a round trip between two QPs of one engine, which
// leaves a second core to a neighbor and the garbage collector.
func BenchmarkTail(b *testing.B) {
	for name, neighbor := range map[string]func(*testing.B){"alone": func(*testing.B) {}, "with garbage collection": generateGarbage} {
		b.Run(name, func(b *testing.B) {
			local := enginetest.NewQPFixture(b, enginetest.Open(b, engine.Config{}), engine.QPConfig{})
			r := newPingPong(b, local, local.ConnectPeer(local.Engine, engine.QPConfig{}))
			samples, last := hdrhistogram.New(1, int64(time.Minute), 3), time.Now()
			r.onRoundTrip = func() {
				now := time.Now()
				_ = samples.RecordValue(int64(now.Sub(last) / 2)) // No sample exceeds the range.
				last = now
			}
			neighbor(b)
			b.ResetTimer()
			last = time.Now()
			r.start(b, b.N)
			assert.OK(b, <-r.result)
			for _, p := range []float64{50, 99, 99.9, 99.999} {
				b.ReportMetric(float64(samples.ValueAtPercentile(p)), fmt.Sprintf("p%v-ns", p))
			}
		})
	}
}

// BenchmarkPosters has goroutines share a QP, and post one signaled write at a time.
func BenchmarkPosters(b *testing.B) {
	for _, goroutines := range []int{1, 2, 64} {
		b.Run(fmt.Sprint(goroutines), func(b *testing.B) {
			local, remote := enginetest.NewConnectedPair(b, engine.Config{})
			var remainingCount, completedCount atomic.Int64
			result := make(chan error, 1)
			assert.OK(b, local.CQ.Subscribe(enginetest.RunToCompletion.Spawn(b, local.Engine, newCompletionHandler(func(c *hw.Completion) {
				if completedCount.Inc() == int64(b.N) {
					result <- c.Err()
				}
			}))))
			remainingCount.Store(int64(b.N))
			writes := local.MakeSendWRs(hw.OpWrite, remote.MR.Remote(), 0)
			b.ResetTimer()
			var posters sync.WaitGroup
			for range goroutines {
				posters.Go(func() {
					for remainingCount.Dec() >= 0 {
						for errors.Is(assert.Err(local.QP.PostSend(writes)), hw.ErrQueueFull) {
							runtime.Gosched()
						}
					}
				})
			}
			assert.OK(b, assert.Receive(b, "the last completion", result))
			posters.Wait()
		})
	}
}
