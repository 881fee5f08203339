package main

import (
	"bytes"
	"crypto/rand"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/dpeng/dpeng/engine/pool"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

const fua = 1 << 30

func TestReadAndWrite(t *testing.T) {
	f := startTarget(t, nil)
	_, q := f.associate()
	expected := make([]byte, maxTransfer)
	_, _ = rand.Read(expected)
	copy(q.data, expected)
	const first, all = testBlocks - maxTransfer/blockSize, maxTransfer/blockSize - 1
	q.execute(success, opWrite, maxTransfer, dwords{10: first, 12: all})

	copy(expected, bytes.Repeat([]byte("capsule!"), blockSize/8))
	q.submit(q.buildCommand(opWrite, 0, dwords{6: 3, 7: 0, 8: blockSize, 9: sglInCapsule << 24, 10: first}), append([]byte("..."), expected[:blockSize]...)...)
	q.expectResponse(success)

	for range 3 * testQueueSize { // Every command slot is reused.
		clear(q.data)
		q.execute(success, opRead, maxTransfer, dwords{10: first, 12: all})
		assert.Equal(t, "the data read matches", bytes.Equal(q.data, expected), true)
	}
	assert.Equal(t, "the file's data matches", bytes.Equal(assert.Must(os.ReadFile(f.volume.file.Name()))(t)[first*blockSize:], expected), true)
}

func TestCommandWaitsForPoolBuffer(t *testing.T) {
	f := startTarget(t, nil)
	_, q := f.associate()
	assert.WaitUntil(t, "the buffers of Connect", func() bool { return f.buffers.Stats().Lent == 0 })
	var all []pool.Buffer
	for b, err := f.buffers.TryGet(maxTransfer); err == nil; b, err = f.buffers.TryGet(maxTransfer) {
		all = append(all, b)
	}
	q.submit(q.buildCommand(opRead, blockSize, nil))
	assert.WaitUntil(t, "the command to wait", func() bool { return f.buffers.Stats().Waiting == 1 })
	for _, b := range all {
		assert.OK(t, f.buffers.Put(b))
	}
	q.expectResponse(success)
}

func TestInvalidCommandStatuses(t *testing.T) {
	admin, q := startTarget(t, nil).associate()
	const inCapsule = sglInCapsule << 24
	for name, c := range map[string]struct {
		queue    *hostQueue
		op       byte
		n        int
		fields   dwords
		expected status
	}{
		"past the end":        {q, opRead, 1024, dwords{10: testBlocks - 1, 12: 1}, 0x80},
		"a block that wraps":  {q, opWrite, 1024, dwords{10: 1<<32 - 1, 11: 1<<32 - 1, 12: 1}, 0x80},
		"another namespace":   {q, opRead, 512, dwords{1: 2}, 0x0b},
		"read of all":         {q, opRead, 512, dwords{1: allNamespaces}, 0x0b},
		"flush of all":        {q, opFlush, 0, dwords{1: allNamespaces}, 0},
		"write zeroes":        {q, 0x08, 0, nil, 0x01},
		"short data":          {q, opRead, 511, nil, 0x0f},
		"no data":             {q, opWrite, 0, nil, 0x0f},
		"beyond MDTS":         {q, opRead, maxTransfer + 512, dwords{12: maxTransfer / 512}, 0x02},
		"fused":               {q, opRead, 512, dwords{0: 0xc1_41_02}, 0x02},
		"PRPs":                {q, opRead, 512, dwords{0: 0xc1_00_02}, 0x02},
		"an SGL segment":      {q, opRead, 512, dwords{9: 0x20 << 24}, 0x11},
		"read into a capsule": {q, opRead, 0, dwords{6: 0, 7: 0, 8: 512, 9: inCapsule}, 0x11},
		"past the capsule":    {q, opWrite, 0, dwords{6: 0, 7: 0, 8: 512, 9: inCapsule}, 0x0f},
		"a capsule's offset":  {q, opWrite, 0, dwords{6: 1, 7: 1 << 31, 8: 512, 9: inCapsule}, 0x16},
		"a property for I/O":  {q, opFabrics, 0, dwords{1: fabricsGet, 11: propertyVS}, 0x01},
		"an unknown property": {admin, opFabrics, 0, dwords{1: fabricsGet, 11: 0x24}, 0x02},
		"format":              {admin, 0x80, 0, nil, 0x01},
		"an unknown CNS":      {admin, opIdentify, 4096, dwords{10: 0x10}, 0x02},
		"identify namespace":  {admin, opIdentify, 4096, dwords{1: 2}, 0x0b},
		"identify, short":     {admin, opIdentify, 64, dwords{10: 1}, 0x0f},
		"discovery log":       {admin, opGetLogPage, 4, dwords{10: 0x70}, 0x109},
		"past a log":          {admin, opGetLogPage, 4, dwords{10: 2, 12: 516}, 0x02},
		"an unknown feature":  {admin, opGetFeatures, 0, dwords{10: 0xc0}, 0x02},
		"saving a feature":    {admin, opSetFeatures, 0, dwords{10: 1<<31 | 6}, 0x10d},
		"queues, too late":    {admin, opSetFeatures, 0, dwords{10: 7}, 0x0c},
	} {
		t.Run(name, func(t *testing.T) {
			c.queue.t = t
			c.queue.execute(c.expected, c.op, c.n, c.fields)
		})
	}
}

func TestConnectValidation(t *testing.T) {
	f := startTarget(t, nil)
	for reason, privateData := range map[byte][]uint16{2: {1, 0, 8, 7}, 3: {0, maxIOQueues + 1, 8, 7}, 4: {0, 0, 129, 128}} {
		reject, _ := errors.AsType[*hw.RejectError](assert.Err(f.dialWith(t.Context(), privateData...)))
		assert.Equal(t, "rejection", reject.PrivateData[:4], []byte{0, 0, reason, 0})
	}

	admin, q := f.dial(0), f.dial(1)
	admin.execute(sequenceError, opKeepAlive, 0, nil)
	admin.connect(connectBadHost, anyController, testNQN, "unlisted")
	assert.Equal(t, "the invalid field's offset", admin.connect(connectInvalid, anyController, "other", testHost), 1<<16|256)
	id := uint16(admin.connect(success, anyController, testNQN, testHost))
	admin.connect(sequenceError, anyController, testNQN, testHost)
	admin.execute(sequenceError, opKeepAlive, 0, nil)
	q.connect(sequenceError, id, testNQN, testHost)
	admin.configure(configEnable)
	q.execute(sequenceError, opFlush, 0, nil)
	q.connect(connectBadHost, id, testNQN, "unlisted")
	q.connect(connectInvalid, id+1, testNQN, testHost)
	q.connect(success, id, testNQN, testHost)
	f.dial(1).connect(sequenceError, id, testNQN, testHost)

	assert.Equal(t, "state after a reset", admin.configure(0), 0)
	assert.Receive(t, "the I/O queue to close", q.Done())
}

func TestDiscoveryListsOnlyForAllowedHosts(t *testing.T) {
	f := startTarget(t, nil)
	for host, expected := range map[string]string{testHost: testNQN, "unlisted": ""} {
		q := f.dial(0)
		id := q.connect(success, anyController, discoveryNQN, host)
		q.configure(configEnable)
		q.execute(success, opGetLogPage, 2048, dwords{10: 511<<16 | 0x70})
		assert.Equal(t, "subsystem", parseString(q.data[1024+256:]), expected)
		f.dial(1).connect(connectInvalid, uint16(id), testNQN, testHost)
	}
}

func TestKeepAliveTimeoutClosesController(t *testing.T) {
	admin, q := startTarget(t, nil).associate()
	admin.submit(admin.buildCommand(opSetFeatures, 0, dwords{10: 0x0f, 11: 1}))
	assert.Receive(t, "the admin queue to close", admin.Done())
	assert.Receive(t, "the I/O queue to close", q.Done())
}

func TestDurabilityWaitsForFdatasyncAndReportsItsFailure(t *testing.T) {
	for name, submit := range map[string]func(admin, q *hostQueue){
		"flush": func(_, q *hostQueue) {
			q.execute(success, opWrite, blockSize, nil)
			q.submit(q.buildCommand(opFlush, 0, nil))
		},
		"FUA": func(_, q *hostQueue) { q.submit(q.buildCommand(opWrite, blockSize, dwords{12: fua})) },
		"no write cache": func(admin, q *hostQueue) {
			admin.execute(success, opSetFeatures, 0, dwords{10: 6})
			q.submit(q.buildCommand(opWrite, blockSize, nil))
		},
	} {
		t.Run(name, func(t *testing.T) {
			started, outcome := make(chan struct{}, 1), make(chan error)
			f := startTarget(t, func() error {
				started <- struct{}{}
				return <-outcome
			})
			t.Cleanup(func() { close(outcome) })
			admin, q := f.associate()
			for i, err := range []error{nil, syscall.EIO} {
				q.data[0] = byte(i + 1)
				submit(admin, q)
				assert.Receive(t, "fdatasync", started)
				assert.Equal(t, "the file's first byte before fdatasync", assert.Must(os.ReadFile(f.volume.file.Name()))(t)[0], byte(i+1))
				admin.execute(success, opKeepAlive, 0, nil) // The target keeps serving during fdatasync.
				assert.Equal(t, "responses before fdatasync returns", len(q.responses), 0)
				outcome <- err
				q.expectResponse([]status{success, writeFault}[i])
			}
			q.execute(writeFault, opFlush, 0, nil) // fdatasync is not called again.
			assert.Equal(t, "state after shutdown", admin.configure(configEnable|1<<14), stateReady|stateFatal|stateShutDown)
		})
	}
}

func TestFullDiskFailsOnlyTheWrite(t *testing.T) {
	f := startTarget(t, nil)
	_, q := f.associate()
	for _, disk := range []struct {
		name     string
		expected status
	}{{"/dev/full", capacityFull}, {f.volume.file.Name(), success}} {
		file := assert.Must(os.OpenFile(disk.name, os.O_RDWR, 0))(t)
		assert.OK(t, syscall.Dup3(int(file.Fd()), int(f.volume.file.Fd()), syscall.O_CLOEXEC))
		assert.OK(t, file.Close())
		q.execute(disk.expected, opWrite, blockSize, nil)
	}
	q.execute(success, opFlush, 0, nil)
}

func TestOpenVolumeLocksAndNeverShrinksFile(t *testing.T) {
	name := filepath.Join(t.TempDir(), "volume")
	assert.Error(t, assert.Err(openVolume(name, 0, nil)), os.ErrNotExist, "--size")
	content := bytes.Repeat([]byte{7}, 2*blockSize+1)
	assert.OK(t, os.WriteFile(name, content, 0o600))
	for _, size := range []int64{0, blockSize, 4 * blockSize} {
		v := assert.Must(openVolume(name, size, nil))(t)
		assert.Equal(t, "blocks", v.blocks, uint64(max(2, size/blockSize)))
		assert.Error(t, assert.Err(openVolume(name, size, nil)), syscall.EWOULDBLOCK, "another target")
		assert.OK(t, v.close())
		assert.Equal(t, "content", assert.Must(os.ReadFile(name))(t)[:len(content)], content)
	}
}

func TestFlags(t *testing.T) {
	parseWith := func(args ...string) (options, error) {
		return parseFlags(append([]string{"--file", "f", "--nqn", "n"}, args...), io.Discard)
	}
	for _, size := range []string{"1GiB", "1g", "1024 MB", "1073741824"} {
		assert.Equal(t, size, assert.Must(parseWith("--size", size))(t).size, 1<<30)
	}
	for _, c := range [][3]string{
		{"--size", "1000", "multiple of 512"}, {"--size", "", "--size"}, {"--size", "1e30", "--size"}, {"--size", "-1g", "--size"},
		{"--allow-host", "", "not a valid NQN"}, {"--allow-host", "a,b", "comma"}, {"--allow-host", "a\r", `"a\r"`},
		{"--nqn", strings.Repeat("n", 224), "223"}, {"--nqn", discoveryNQN, "discovery"}, {"--file", "", "--file"},
	} {
		if _, err := parseWith(c[0], c[1]); err == nil || !strings.Contains(err.Error(), c[2]) {
			t.Errorf("%s %q: the error is %v, expected it to contain %s", c[0], c[1], err, c[2])
		}
	}
}

// A command that passes validate must execute without a panic, and must not change the file's
// size.
func FuzzCommand(f *testing.F) {
	for _, op := range []byte{opWrite, opRead, opIdentify, opSetFeatures, opFabrics} {
		s := sqe{0: op, 1: 0x40, 4: 1, 33: 2, 39: sglKeyed}
		f.Add(s[:], true)
		f.Add(s[:], false)
	}
	v := assert.Must(openVolume(filepath.Join(f.TempDir(), "volume"), testBlocks*blockSize, nil))(f)
	f.Cleanup(func() { assert.OK(f, v.close()) })
	f.Fuzz(func(t *testing.T, capsule []byte, admin bool) {
		var c command
		n := len(capsule) - copy(c.sqe[:], capsule)
		if c.validate(n) != success || c.opcode() == opFabrics && c.fabricsType() == fabricsConnect {
			return
		}
		if d := c.sgl(); d.kind == sglInCapsule && d.length > 0 {
			c.data = capsule[sqeSize+d.addr:][:d.length]
		} else {
			c.data = make([]byte, d.length)
		}
		q := &queue{target: &target{volume: v}, ctx: t.Context(), id: 1, timer: time.AfterFunc(time.Hour, func() {})}
		defer q.timer.Stop()
		if admin {
			q.id = 0
		}
		q.controller.Store(&controller{state: stateReady})
		if q.dispatch(&c) == success && c.returnsData && c.sgl().kind == sglInCapsule {
			t.Error("a command returns data but has no keyed SGL")
		}
		assert.Equal(t, "size", assert.Must(v.file.Stat())(t).Size(), testBlocks*blockSize)
	})
}

// The volume uses pread and pwrite, not a mapping, so truncation cannot raise SIGBUS.
func TestTruncatedFileFailsOnlyTheRead(t *testing.T) {
	f := startTarget(t, nil)
	admin, q := f.associate()
	expected := assert.RandomBytes(1, 2*blockSize)
	copy(q.data, expected)
	q.execute(success, opWrite, 2*blockSize, dwords{12: 1})
	assert.OK(t, os.Truncate(f.volume.file.Name(), blockSize))

	q.execute(readError, opRead, blockSize, dwords{10: testBlocks - 1})
	q.execute(readError, opRead, 2*blockSize, dwords{12: 1})
	admin.execute(success, opKeepAlive, 0, nil)
	clear(q.data)
	q.execute(success, opRead, blockSize, nil)
	assert.Equal(t, "the remaining block", q.data[:blockSize], expected[:blockSize])
	q.execute(success, opWrite, blockSize, dwords{10: testBlocks - 1})
	q.execute(success, opRead, blockSize, dwords{10: testBlocks - 1})
}
