package poller

import (
	"log/slog"
	"os"
	"os/exec"
	"slices"
	"sync"
	"testing"

	"go.uber.org/atomic"
	"go.uber.org/goleak"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/readyset"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m, goleak.IgnoreCurrent()) }

// idleDevice is a device that raises no events.
type idleDevice struct{ hw.Device }

func (idleDevice) NextEvent() hw.Event     { return hw.Event{} }
func (idleDevice) Notify() <-chan struct{} { return nil }

// A mockTarget behaves as a CQ actor does: Poll returns false while another worker is in it.
type mockTarget struct {
	slot                 *Slot
	ownership            sync.Mutex
	hasWork              atomic.Bool
	skipCount, pollCount atomic.Int64
	onIdle               func() // runs after the ready bit is cleared, with ownership held
}

func (c *mockTarget) Poll(arm bool) bool {
	if !c.ownership.TryLock() {
		c.skipCount.Inc()
		return false
	}
	defer c.ownership.Unlock()
	c.pollCount.Inc()
	if c.hasWork.Swap(false) {
		return true
	}
	if arm {
		c.slot.ClearReady()
		c.onIdle()
	}
	return false
}

func startPool(t *testing.T, workers int) *Pool {
	t.Helper()
	p := assert.Must(Start(idleDevice{}, Config{Workers: workers, Spin: -1, Logger: slog.New(slog.DiscardHandler)}))(t)
	t.Cleanup(func() { assert.OK(t, p.Stop()) })
	waitUntilIdle(t, p)
	return p
}

// waitUntilIdle waits until the workers sleep, and the watchdog has stopped too.
func waitUntilIdle(t *testing.T, p *Pool) {
	t.Helper()
	assert.WaitUntil(t, "the pool to be idle", func() bool {
		p.mu.Lock()
		defer p.mu.Unlock()
		return p.AwakeCount() == 0 && !p.isWatchdogArmed && len(p.wake) == 0
	})
}

func addTarget(t *testing.T, p *Pool, num uint32, onIdle func()) *mockTarget {
	t.Helper()
	c := &mockTarget{slot: assert.Must(p.NewSlot(num))(t), onIdle: onIdle}
	c.slot.Serve(c)
	return c
}

func TestIdleTargetsAreNotPolled(t *testing.T) {
	p := startPool(t, 2)
	wentIdle := make(chan struct{}, 8)
	idle := addTarget(t, p, 1, func() { wentIdle <- struct{}{} })
	assert.Receive(t, "the target to go idle", wentIdle)
	waitUntilIdle(t, p)
	pollCount := idle.pollCount.Load()

	busy := addTarget(t, p, 2, func() {})
	assert.WaitUntil(t, "a poll", func() bool { return busy.pollCount.Load() > 0 })
	waitUntilIdle(t, p)
	assert.Equal(t, "polls of the idle target", idle.pollCount.Load(), pollCount)
}

// Work arrives just after one worker has cleared the target's ready bit. The other worker
// finds the target busy and sleeps again, so the first must poll once more.
func TestLastWorkerPollsAgainBeforeSleeping(t *testing.T) {
	p := startPool(t, 2)
	p.mu.Lock()
	p.isWatchdogArmed = true // Keeps the watchdog from masking the lost wake-up.
	p.mu.Unlock()

	held, release := make(chan struct{}), make(chan struct{})
	c := addTarget(t, p, 1, sync.OnceFunc(func() {
		close(held)
		<-release
	}))
	assert.Receive(t, "the target to go idle", held)
	c.hasWork.Store(true)
	c.slot.Wake()
	assert.WaitUntil(t, "the other worker to sleep", func() bool { return c.skipCount.Load() > 0 && p.AwakeCount() == 1 && len(p.wake) == 0 })
	close(release)
	assert.WaitUntil(t, "the work to be done", func() bool { return !c.hasWork.Load() })
}

func TestSlotsAreLimitedAndReused(t *testing.T) {
	p := startPool(t, 1)
	var last *Slot
	for num := range uint32(readyset.Capacity) {
		last = assert.Must(p.NewSlot(num))(t)
	}
	assert.Error(t, assert.Err(p.NewSlot(readyset.Capacity)), hw.ErrLimit, "CQs")
	last.Unregister()
	c := addTarget(t, p, readyset.Capacity, func() {})
	assert.WaitUntil(t, "a poll", func() bool { return c.pollCount.Load() > 0 })
}

func TestTargetPanicTerminatesProcess(t *testing.T) {
	const childVariable = "DPENG_TEST_PANIC"
	if os.Getenv(childVariable) != "" {
		slot := assert.Must(startPool(t, 1).NewSlot(1))(t)
		slot.Serve(&mockTarget{slot: slot, onIdle: func() { panic("oops") }})
		<-assert.Context(t).Done()
		return
	}
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), childVariable+"=1")
	output, _ := cmd.CombinedOutput() // The output shows how the child exited.
	assert.Contains(t, string(output), "panic: oops", "(*mockTarget).Poll")
}

// A notifyCountingDevice counts the times that a worker waits on it.
type notifyCountingDevice struct {
	idleDevice
	notifyCount atomic.Int64
}

func (d *notifyCountingDevice) Notify() <-chan struct{} {
	d.notifyCount.Inc()
	return nil
}

func TestRemainingWorkerWaitsOnDeviceAtMaxBlocked(t *testing.T) {
	device := new(notifyCountingDevice)
	p := assert.Must(Start(device, Config{Workers: 2, Spin: -1, Logger: slog.New(slog.DiscardHandler)}))(t)
	t.Cleanup(func() { assert.OK(t, p.Stop()) })
	waitUntilIdle(t, p)
	p.mu.Lock()
	p.blockedCount += MaxBlocked
	p.mu.Unlock()

	blocked, released := make(chan int64, 1), make(chan struct{})
	release := sync.OnceFunc(func() { close(released) })
	defer release()
	addTarget(t, p, 1, sync.OnceFunc(func() {
		blocked <- device.notifyCount.Load()
		<-released
	}))
	notifyCount := assert.Receive(t, "a worker to block", blocked)
	assert.WaitUntil(t, "the other worker to wait on the device", func() bool { return device.notifyCount.Load() > notifyCount })

	countMissingWorkers := func() int {
		p.mu.Lock()
		defer p.mu.Unlock()
		return len(slices.DeleteFunc(slices.Clone(p.workers), func(w *worker) bool { return w != nil }))
	}
	assert.WaitUntil(t, "the blocked worker to be retired without a replacement", func() bool { return countMissingWorkers() == 1 })
	release()
	assert.WaitUntil(t, "the replacement", func() bool { return countMissingWorkers() == 0 })
}
