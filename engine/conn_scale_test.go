package engine_test

import (
	"os"
	"runtime"
	"strings"
	"testing"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
)

// startConnectLoop accepts connections on s in the background. It returns a function that
// dials and closes one connection, and waits until the server has closed its side.
func (s *service) startConnectLoop() (connectAndClose func()) {
	ctx, served := s.tb.Context(), make(chan error, 1)
	go func() {
		for ctx.Err() == nil {
			c, err := s.listener.Accept(ctx)
			if err == nil {
				<-c.Done()
				err = c.Close()
			}
			served <- err
		}
	}()
	return func() {
		assert.OK(s.tb, assert.Must(s.client.Dial(ctx, s.address))(s.tb).Close())
		assert.OK(s.tb, <-served)
	}
}

type resourceUsage struct{ heap, descriptors, mappings, goroutines int }

func (s *service) measureUsage() resourceUsage {
	s.expectNoHandshakes()
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return resourceUsage{
		heap:        int(stats.HeapAlloc),
		descriptors: len(assert.Must(os.ReadDir("/proc/self/fd"))(s.tb)),
		mappings:    strings.Count(string(assert.Must(os.ReadFile("/proc/self/maps"))(s.tb)), "memfd:"),
		goroutines:  runtime.NumGoroutine(),
	}
}

func TestTenThousandConnectionsLeakNoResources(t *testing.T) {
	const warmupCount, cycleCount = 4096, 10_000 // The warm-up fills the time-wait table.
	enginetest.ForEachLink(t, func(t *testing.T, client, server string) {
		s := newService(t, enginetest.Open(t, engine.Config{Device: client, Spin: -1}), enginetest.Open(t, engine.Config{Device: server, Spin: -1}))
		connectAndClose := s.startConnectLoop()
		for range warmupCount {
			connectAndClose()
		}
		before := s.measureUsage()
		for range cycleCount {
			connectAndClose()
		}
		after := s.measureUsage()
		t.Logf("before: %+v, after: %+v", before, after)
		const heapTolerance = 1 << 20 // Go's maps grow once more when their entries are replaced.
		if after.heap > before.heap+heapTolerance || after.descriptors > before.descriptors || after.mappings > before.mappings || after.goroutines > before.goroutines+4 {
			t.Fatal("resource usage has grown")
		}
	})
}

// BenchmarkConnect makes one connection at a time, with the default queue sizes
// and a CQ of its own on each side.
func BenchmarkConnect(b *testing.B) {
	fabric := enginetest.NewShmDeviceName()
	for link, devices := range map[string][2]string{"shm": {fabric, fabric}, "udp": {enginetest.NewUDPDeviceName(), enginetest.NewUDPDeviceName()}} {
		b.Run(link, func(b *testing.B) {
			connectAndClose := newService(b, enginetest.Open(b, engine.Config{Device: devices[0]}), enginetest.Open(b, engine.Config{Device: devices[1]})).startConnectLoop()
			b.ReportAllocs()
			for b.Loop() {
				connectAndClose()
			}
			b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "conns/s")
		})
	}
}
