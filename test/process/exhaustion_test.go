package process

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
)

// limitDescriptors lets the child open only spare more descriptors.
func (c *child) limitDescriptors(spare int) (restoreLimit func()) {
	c.t.Helper()
	for fd := uint64(0); ; fd++ {
		if _, err := os.Lstat(c.formatProcPath(fmt.Sprint("fd/", fd))); err != nil {
			if spare--; spare < 0 {
				return assert.SetResourceLimit(c.t, c.cmd.Process.Pid, unix.RLIMIT_NOFILE, fd)
			}
		}
	}
}

// limitMemory lets the child map only spare more bytes.
func (c *child) limitMemory(spare int) (restoreLimit func()) {
	c.t.Helper()
	statm := strings.Fields(string(assert.Must(os.ReadFile(c.formatProcPath("statm")))(c.t)))
	return assert.SetResourceLimit(c.t, c.cmd.Process.Pid, unix.RLIMIT_AS, uint64(assert.Must(strconv.Atoi(statm[0]))(c.t)*os.Getpagesize()+spare))
}

const (
	noDescriptorsText      = "too many open files"
	peerOutOfResourcesText = "the peer is out of resources"
)

// callWithIncreasingLimit calls method with 0, 1, 2... free descriptors until it succeeds.
func (c *child) callWithIncreasingLimit(method string, arg any) {
	c.t.Helper()
	before := c.getUsage()
	for spare := 0; ; spare++ {
		restoreLimit := c.limitDescriptors(spare)
		_, err := tryCall[None](c, method, arg)
		restoreLimit()
		if err == nil {
			return
		}
		assert.Contains(c.t, err.Error(), noDescriptorsText)
		c.waitForUsage(before)
	}
}

func TestOpenAndListenRunOutOfDescriptors(t *testing.T) {
	enginetest.ForEachSoftLink(t, func(t *testing.T, _, server string) {
		c := startChild(t, options{})
		c.callWithIncreasingLimit("OpenEngine", server)
		for _, settings := range makeLevelSettings(server) {
			c.callWithIncreasingLimit("Serve", settings)
		}
	})
}

// findLevelSettings returns the settings of one API level.
func findLevelSettings(level, server string) ConnSettings {
	all := makeLevelSettings(server)
	return all[slices.IndexFunc(all, func(t ConnSettings) bool { return t.Level == level })]
}

// Each step of the connection set-up runs out of descriptors once. The steps of package
// blocking include those of the other levels.
func TestClientRunsOutOfDescriptors(t *testing.T) {
	enginetest.ForEachSoftLink(t, func(t *testing.T, clientDevice, serverDevice string) {
		settings := findLevelSettings("blocking", serverDevice)
		server, idle := role{serverDevice, "Serve", []ConnSettings{settings}}.startChild(t)
		dialWithIncreasingLimit(t, clientDevice, server, idle, func(client *child, spare int) error {
			restoreLimit := client.limitDescriptors(spare)
			_, err := tryCall[None](client, "RunClient", settings)
			if restoreLimit(); err != nil {
				assert.Contains(t, err.Error(), noDescriptorsText)
			}
			call[None](client, "RunClient", settings)
			return err
		})
	})
}

func TestServerRunsOutOfDescriptors(t *testing.T) {
	enginetest.ForEachSoftLink(t, func(t *testing.T, clientDevice, serverDevice string) {
		settings := findLevelSettings("blocking", serverDevice)
		server, idle := role{serverDevice, "Serve", []ConnSettings{settings}}.startChild(t)
		shortTimeout := settings
		shortTimeout.Timeout = keepAlive // Without a session, a server on shm cannot respond.
		dialWithIncreasingLimit(t, clientDevice, server, idle, func(client *child, spare int) error {
			restoreLimit := server.limitDescriptors(spare)
			_, err := tryCall[None](client, "RunClient", shortTimeout)
			if restoreLimit(); strings.Contains(fmt.Sprint(err), "rejected") {
				assert.Contains(t, err.Error(), peerOutOfResourcesText)
			}
			call[None](client, "RunClient", settings)
			return err
		})
		server.waitForLog("connection not accepted", noDescriptorsText)
		assert.Equal(t, "a dropped descriptor was logged as an unsealed one", call[bool](server, "HasLogLine", []string{"sealed"}), false)
	})
}

// dialWithIncreasingLimit calls dial with a new client and 0, 1, 2... spare descriptors
// until it succeeds. The server must free the resources of every attempt.
func dialWithIncreasingLimit(t *testing.T, device string, server *child, idle usage, dial func(client *child, spare int) error) {
	t.Helper()
	for spare, served := 0, false; !served; spare++ {
		if spare > 20 {
			t.Fatal("the dial still fails with 20 spare descriptors")
		}
		client, _ := role{device: device}.startChild(t)
		served = dial(client, spare) == nil
		client.killAndWait()
		server.waitForUsage(idle)
	}
}

// The Go runtime aborts if it cannot map memory, so the limit leaves spare bytes and the
// window exceeds them.
func TestRunningOutOfMemory(t *testing.T) {
	const spare, window = 120 << 20, 128 << 20
	enginetest.ForEachSoftLink(t, func(t *testing.T, clientDevice, serverDevice string) {
		small := findLevelSettings("netconn", serverDevice)
		large := small
		large.Window = window
		server, _ := role{serverDevice, "Serve", []ConnSettings{large}}.startChild(t)
		client, _ := role{device: clientDevice}.startChild(t)
		call[None](client, "RunClient", small)
		for limited, cause := range map[*child]string{client: "cannot allocate memory", server: peerOutOfResourcesText} {
			before := limited.getUsage()
			restoreLimit := limited.limitMemory(spare)
			assert.Contains(t, fmt.Sprint(assert.Err(tryCall[None](client, "RunClient", large))), cause)
			call[None](client, "RunClient", small)
			restoreLimit()
			limited.waitForUsage(before)
		}
	})
}
