//go:build lab

package lab_test

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/dpeng/dpeng/internal/testutil/assert"
)

const (
	subsystem = "nqn.2026-01.example:volume"
	initiator = "nqn.2026-01.example:host"
	// The guest has only one controller at a time.
	controller, disk = "/dev/nvme0", "/dev/nvme0n1"

	fio = "fio --name job --filename " + disk + " --direct 1 --ioengine libaio --iodepth 32 --rw randwrite " +
		"--bsrange 512-256k --verify crc32c --verify_fatal 1 --verify_state_save 0 "
)

// TestNVMe connects Linux's NVMe host driver to examples/nvmet.
func TestNVMe(t *testing.T) {
	t.Parallel()
	for _, tool := range []string{"nvme", "fio", "mkfs.ext4", "e2fsck", "setpriv"} {
		assert.SkipUnless(t, tool, assert.Err(exec.LookPath(tool)) == nil)
	}
	s := &storage{guest: bootGuest(t, link{1500, 1024}), program: buildCommand(t, "examples/nvmet"), file: filepath.Join(t.TempDir(), "volume")}
	assert.OK(t, os.Chmod(filepath.Dir(filepath.Dir(s.file)), 0o755)) // The unprivileged target needs access to both directories.
	assert.OK(t, os.Chmod(filepath.Dir(s.file), 0o777))
	s.run(t, "modprobe -a nvme-rdma ext4")
	defer func() {
		if t.Failed() {
			t.Log(s.run(t, "dmesg | tail -n 60"))
		}
	}()

	t.Run("udp", func(t *testing.T) {
		s.serve(t, ipv4.host)
		s.connect(t, ipv4.host)
		t.Run("Commands", s.testCommands)
		t.Run("fio", func(t *testing.T) { s.run(t, fio+"--size 16m") })
		t.Run("ext4", s.testFilesystem)
		s.testKill(t)
		s.stop(t)
	})
	t.Run("IPv6", func(t *testing.T) {
		s.serve(t, ipv6.host)
		s.connect(t, ipv6.host)
		s.run(t, fmt.Sprint("cmp -n 4M data ", disk, " -i 0:", killOffset))
		s.stop(t)
	})
	t.Run("rxe0", func(t *testing.T) {
		target := s.launchJob(t, fmt.Sprint(s.program, " -d rxe0 --file /dev/shm/volume --size 64MiB --nqn ", subsystem,
			" --allow-host ", initiator, " & echo $! >target.pid; wait $!"))
		s.waitUntil(t, "the target", func() bool { return strings.Contains(target.output(), "listening") || target.hasExited() })
		s.connect(t, ipv4.guest)
		s.run(t, fio+"--size 8m && nvme flush "+disk+" && nvme disconnect-all && kill $(<target.pid)")
		target.wait()
	})
	// These tests share the guest only to avoid another boot.
	t.Run("netconn on rxe0", func(t *testing.T) { s.runTests(t, "engine/netconn", "Conformance$|HalfClose|NoEOF") })
	t.Run("blocking on rxe0", func(t *testing.T) { s.runTests(t, "engine/blocking", "Many|MoreCallers|Sizes|Memory") })
}

// storage is a guest, and an NVMe target that runs on the host.
type storage struct {
	*guest
	program, file string
	target        *exec.Cmd
}

func (s *storage) run(t *testing.T, command string) string {
	t.Helper()
	return s.startJob(t, command)()
}

// runTests runs some of a package's tests in the guest, on its kernel device.
func (s *storage) runTests(t *testing.T, pkg, pattern string) {
	t.Helper()
	assert.Contains(t, s.run(t, fmt.Sprintf("DPENG_DEVICE=rxe0 %s -test.v -test.run '(%s)/rxe0'", buildTests(t, pkg), pattern)), "/rxe0 (")
}

// serve starts the target on the software HCA, as an unprivileged user.
func (s *storage) serve(t *testing.T, addr netip.Addr) {
	t.Helper()
	log := assert.Must(os.Create(filepath.Join(t.TempDir(), "log")))(t)
	readLog := func() string { return string(assert.Must(os.ReadFile(log.Name()))(t)) }
	s.target = exec.Command("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "--pdeathsig=KILL", s.program,
		"-d", "udp:"+addr.String(), "--file", s.file, "--size", "128MiB", "--nqn", subsystem, "--allow-host", initiator)
	s.target.Stderr = log
	s.host.Start(s.target)
	assert.OK(t, log.Close())
	t.Cleanup(func() { t.Log("target log:\n", readLog()) })
	s.waitUntil(t, "the target", func() bool { return strings.Contains(readLog(), "listening") || strings.Contains(readLog(), "nvmet:") })
	assert.Contains(t, readLog(), "listening")
}

func (s *storage) stop(t *testing.T) {
	t.Helper()
	s.run(t, "nvme disconnect-all")
	assert.OK(t, s.target.Process.Signal(syscall.SIGTERM))
	assert.OK(t, s.target.Wait())
}

func (s *storage) connect(t *testing.T, addr netip.Addr) {
	t.Helper()
	at := fmt.Sprint(" -t rdma -a ", addr, " -s 4420 -q ")
	assert.Contains(t, s.run(t, "nvme discover"+at+initiator), "Records 1,", "subnqn:  "+subsystem, "traddr:  "+addr.String(), "trsvcid: 4420")
	connect := "nvme connect -n " + subsystem + " --reconnect-delay 1 --nr-write-queues 1 --nr-poll-queues 1" + at
	s.run(t, "! "+connect+"nqn.2026-01.example:unlisted && dmesg -c | grep 'is not allowed, hostnqn'")
	s.run(t, connect+initiator+" && until [[ -b "+disk+" ]]; do sleep 0.1; done")
	assert.Contains(t, s.run(t, "cat /sys/class/nvme/nvme0/queue_count"), "4\n") // The admin queue and three I/O queues.
}

// testCommands checks nvme-cli's decoding of the target's pages and statuses.
func (s *storage) testCommands(t *testing.T) {
	for command, expectedTexts := range map[string][]string{
		"nvme id-ctrl " + controller:                  {"dpeng nvmet", "vwc       : 0x1", "ioccsz    : 260", "subnqn    : " + subsystem},
		"nvme id-ns " + disk:                          {"nsze    : 0x40000", "lbads:9 "},
		"nvme smart-log -o json " + controller:        {`"critical_warning":0`, `"avail_spare":100`},
		"nvme get-feature -f 7 " + controller:         {"0x00020002"},
		"nvme write -f -z 512 -d /dev/zero " + disk:   {"Success"},
		"! nvme read -s 262144 -z 512 " + disk:        {"LBA Out of Range"},
		"! nvme dsm -d -s 0 -b 1 " + disk:             {"Invalid Command Opcode"},
		"! nvme get-log -i 0xc0 -l 512 " + controller: {"Invalid Log Page"},
		"nvme reset " + controller:                    nil,
	} {
		t.Run(strings.Fields(strings.TrimPrefix(command, "! "))[1], func(t *testing.T) { assert.Contains(t, s.run(t, command), expectedTexts...) })
	}
}

func (s *storage) testFilesystem(t *testing.T) {
	s.run(t, fmt.Sprintf(`set -ex; mkfs.ext4 -qF %[1]s 32M; mount %[1]s /mnt; cp -r /usr/include/infiniband /mnt; head -c 8M %[2]s >/mnt/large; umount /mnt
		e2fsck -fn %[1]s; mount %[1]s /mnt; diff -r {/usr/include,/mnt}/infiniband; cmp -n 8M %[2]s /mnt/large; umount /mnt`, disk, s.program))
}

// killOffset is the volume offset of testKill's flushed writes, beyond the range that fio
// writes.
const killOffset = 64 << 20

// testKill kills the target while fio runs and a shell loop writes and flushes chunks. The
// loop reports each flushed chunk, and pauses halfway until the target has been killed.
func (s *storage) testKill(t *testing.T) {
	const chunkCount, chunkSize = 16, 256 << 10
	data := make([]byte, chunkCount*chunkSize)
	_, _ = rand.Read(data)
	assert.OK(t, os.WriteFile(filepath.Join(s.sharedDirectory, "data"), data, 0o600))
	before := s.readVolume(t, 0, 4<<20)
	load := s.launchJob(t, "until [[ -e killed ]]; do "+fio+"--size 8m || exit; done")
	s.waitUntil(t, "fio to write", func() bool { return !bytes.Equal(s.readVolume(t, 0, 4<<20), before) })
	loop := s.launchJob(t, fmt.Sprintf(`for i in {0..%d}; do
		((i < %d)) || until [[ -e killed ]]; do sleep 0.1; done
		dd if=data of=%s bs=%d skip=$i seek=$((%d + i)) count=1 oflag=direct conv=fdatasync status=none || exit; echo flushed; done`,
		chunkCount-1, chunkCount/2, disk, chunkSize, killOffset/chunkSize))
	s.waitUntil(t, "some flushes", func() bool { return strings.Count(loop.output(), "flushed") >= 3 || loop.hasExited() })

	assert.OK(t, s.target.Process.Kill())
	assert.Equal(t, "the target's exit status", fmt.Sprint(s.target.Wait()), "signal: killed")
	assert.OK(t, os.WriteFile(filepath.Join(s.sharedDirectory, "killed"), nil, 0o600))
	flushed := strings.Count(loop.output(), "flushed") * chunkSize
	assert.Equal(t, "the flushed chunks are in the file", flushed > 0 && bytes.Equal(s.readVolume(t, killOffset, flushed), data[:flushed]), true)

	s.serve(t, ipv4.host)
	loop.wait()
	load.wait()
	s.run(t, fmt.Sprintf("dmesg | grep 'Successfully reconnected' && dd if=%s iflag=direct bs=%d skip=%d count=%d | cmp - data",
		disk, chunkSize, killOffset/chunkSize, chunkCount))
}

func (s *storage) readVolume(t *testing.T, offset int64, n int) []byte {
	t.Helper()
	file, p := assert.Must(os.Open(s.file))(t), make([]byte, n)
	assert.Must(file.ReadAt(p, offset))(t)
	assert.OK(t, file.Close())
	return p
}
