package bench

import (
	"context"
	"fmt"
	"net"
	"os"
	"sync"
	"testing"

	"go.uber.org/goleak"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/hwtest"
)

func TestMain(m *testing.M) {
	ServeIfChild()
	goleak.VerifyTestMain(m, goleak.IgnoreCurrent())
}

var (
	apis        = []API{Actor, Direct}
	testOptions = Options{Device: fmt.Sprintf("shm:bench-%d", os.Getpid())}
)

// startServer serves in this process until the test ends, and returns the address.
func startServer(t *testing.T, open opener) string {
	t.Helper()
	hwtest.CheckLeaks(t)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	assert.OK(t, err)
	s := newServer(testOptions)
	s.open = open
	var serving sync.WaitGroup
	serving.Go(func() {
		if err := s.acceptClients(t.Context(), listener); err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(serving.Wait)
	return listener.Addr().String()
}

// runClient is Run with a choice of driver.
func runClient(ctx context.Context, t *testing.T, server string, open opener, p Params) (results []Result, err error) {
	t.Helper()
	e, err := openEndpoint(open, p, Adapter{})
	assert.OK(t, err)
	err = runWithServer(ctx, e, server, func(r Result) { results = append(results, r) })
	assert.OK(t, e.driver.close())
	return results, err
}

// measureOne runs one size, which must succeed, against a new server.
func measureOne(t *testing.T, client opener, p Params) Result {
	t.Helper()
	results, err := runClient(t.Context(), t, startServer(t, testOptions.open), client, p)
	assert.OK(t, err)
	if len(results) != 1 {
		t.Fatalf("%d results, expected 1", len(results))
	}
	return results[0]
}

// An interceptor observes, and may modify, an endpoint's memory regions and send requests.
type interceptor struct {
	onAlloc func(hw.MR, hw.Access)
	onPost  func([]hw.SendWR) // receives a copy of each post list
}

func (hooks interceptor) open(p Params) (driver, error) {
	d, err := testOptions.open(p)
	return interceptedDriver{d, hooks}, err
}

type interceptedDriver struct {
	driver
	hooks interceptor
}

func (d interceptedDriver) Alloc(size int, access hw.Access) (hw.MR, error) {
	region, err := d.driver.Alloc(size, access)
	if d.hooks.onAlloc != nil {
		d.hooks.onAlloc(region, access)
	}
	return region, err
}

func (d interceptedDriver) newQP(typ hw.QPType, size hw.QPSize, gidIndex int) (queuePair, error) {
	q, err := d.driver.newQP(typ, size, gidIndex)
	if d.hooks.onPost != nil {
		q.poster = interceptedPoster{q.poster, d.hooks.onPost}
	}
	return q, err
}

type interceptedPoster struct {
	poster
	callback func([]hw.SendWR)
}

func (p interceptedPoster) PostSend(wrs []hw.SendWR) (int, error) {
	wrs = append([]hw.SendWR(nil), wrs...)
	p.callback(wrs)
	return p.poster.PostSend(wrs)
}

// interceptRequests calls callback for each send request, numbering them from 1.
func interceptRequests(callback func(n int, wr *hw.SendWR)) opener {
	n := 0
	return interceptor{onPost: func(wrs []hw.SendWR) {
		for i := range wrs {
			n++
			callback(n, &wrs[i])
		}
	}}.open
}
