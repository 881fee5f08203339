package baseline

import (
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dpeng/dpeng/bench/internal/cpu"
	"github.com/dpeng/dpeng/internal/spin"
)

// A counter is padded so that it shares neither its cache line nor the adjacent
// line, which the hardware prefetcher fetches with it.
type counter struct {
	_ [128]byte
	atomic.Int64
	_ [128]byte
}

// stopped is the counter value that tells the other thread to exit.
const stopped = -1

// waitFor spins until the counter reaches n or is stopped, and returns its value.
func (c *counter) waitFor(n int64) int64 {
	for spinCount := 1; ; spinCount++ {
		if v := c.Load(); v >= n || v == stopped {
			return v
		}
		if spinCount%(1<<14) == 0 {
			new(spin.Yielder).Yield() // The other thread is not running.
		}
	}
}

// runOnPinnedThreads runs client on cpus[0] and server on cpus[1], and waits for both.
func runOnPinnedThreads(cpus CPUs, client, server func()) error {
	if runtime.GOMAXPROCS(0) < 2 {
		return errors.New("GOMAXPROCS is 1, expected at least 2 to run two threads concurrently")
	}
	var (
		pinned, done sync.WaitGroup
		errs         [2]error
	)
	pinned.Add(2)
	for i, work := range []func(){client, server} {
		done.Go(func() {
			errs[i] = cpu.PinThread(cpus[i])
			pinned.Done()
			if pinned.Wait(); errs == [2]error{} {
				work()
			}
		})
	}
	done.Wait()
	return errors.Join(errs[:]...)
}

// measureOneWayLatency calls runBatch, which makes batchSize round trips, for d and
// at least 16 times. It returns the median of half a round trip, in nanoseconds.
func measureOneWayLatency(d time.Duration, batchSize int, runBatch func() error) (float64, error) {
	var samples []float64
	for start, last := time.Now(), time.Duration(0); last < d || len(samples) < 16; {
		if err := runBatch(); err != nil {
			return 0, err
		}
		now := time.Since(start)
		samples, last = append(samples, float64(now-last)/float64(2*batchSize)), now
	}
	return median(samples), nil
}

// measurePingPong returns the one-way latency between two threads, of which the
// client writes ping and polls pong, and the server does the reverse.
func measurePingPong(cpus CPUs, d time.Duration, ping, pong *counter) (ns float64, err error) {
	const roundTripCount = 64 // per clock read
	err = runOnPinnedThreads(cpus, func() {
		defer ping.Store(stopped)
		n := int64(0)
		ns, _ = measureOneWayLatency(d, roundTripCount, func() error { // The batch returns no error.
			for range roundTripCount {
				ping.Store(n + 1)
				n = pong.waitFor(n + 2)
			}
			return nil
		})
	}, func() {
		for n := ping.waitFor(1); n != stopped; n = ping.waitFor(n + 2) {
			pong.Store(n + 1)
		}
	})
	return ns, err
}

// allocTouched returns a buffer whose pages have been written, so that none is
// backed by the shared zero page.
func allocTouched(size int) []byte {
	buf := make([]byte, size)
	for i := range buf {
		buf[i] = byte(i)
	}
	return buf
}
