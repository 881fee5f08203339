package engine_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
)

const (
	mappedFileSize = 1 << 20
	truncatedSize  = 64 << 10
)

// registerTruncatedFile registers a file mapping, and then truncates the file to truncatedSize.
func registerTruncatedFile(t *testing.T, e *engine.Engine) hw.MR {
	t.Helper()
	file := assert.Must(os.Create(filepath.Join(t.TempDir(), "volume")))(t)
	assert.OK(t, file.Truncate(mappedFileSize))
	mem := assert.Must(unix.Mmap(int(file.Fd()), 0, mappedFileSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))(t)
	mr := assert.Must(e.Register(mem, hw.FullAccess))(t)
	assert.OK(t, errors.Join(file.Truncate(truncatedSize), file.Close()))
	t.Cleanup(func() { assert.OK(t, errors.Join(mr.Close(), unix.Munmap(mem))) })
	return mr
}

func TestTruncatedFileFailsOnlyTheRequestsThatTouchIt(t *testing.T) {
	enginetest.ForEachSoftLink(t, func(t *testing.T, clientDevice, serverDevice string) {
		client, server := enginetest.Open(t, engine.Config{Device: clientDevice}), enginetest.Open(t, engine.Config{Device: serverDevice})
		localFile, remoteFile := registerTruncatedFile(t, client), registerTruncatedFile(t, server)
		localMemory, remoteMemory := assert.Must(client.Alloc(mappedFileSize, hw.FullAccess))(t), assert.Must(server.Alloc(mappedFileSize, hw.FullAccess))(t)

		// run executes op on the last bytes of the file, many times so that shm reaches its
		// one-copy paths, and then across or beyond the end of the file.
		run := func(t *testing.T, op hw.Opcode, length int, local, remote hw.MR) (status hw.Status, requester, responder error) {
			a := enginetest.NewQPFixture(t, client, engine.QPConfig{})
			b := a.ConnectPeer(server, engine.QPConfig{})
			sent := a.SubscribeRecorder()
			b.SubscribeRecorder()
			post := func(offset int) {
				assert.Must(b.QP.PostRecv([]hw.RecvWR{{SGL: []hw.SGE{remote.SGE(offset, length)}}}))(t)
				assert.Must(a.QP.PostSend([]hw.SendWR{{Op: op, SGL: []hw.SGE{local.SGE(offset, length)}, Remote: remote.Remote().Add(offset)}}))(t)
			}
			for range 20 {
				post(truncatedSize - length)
				sent.ExpectCompletions(hw.Success, 0)
			}
			post(truncatedSize - length/2&^7)
			return sent.NextCompletion().Status, a.QP.Err(), b.QP.Err()
		}
		for _, op := range []hw.Opcode{hw.OpSend, hw.OpWrite, hw.OpWriteImm, hw.OpRead, hw.OpFetchAdd} {
			for _, length := range []int{8, 200, 32 << 10} {
				if op.IsAtomic() && length != 8 {
					continue
				}
				t.Run(fmt.Sprintf("%v/%d/local", op, length), func(t *testing.T) {
					status, cause, _ := run(t, op, length, localFile, remoteMemory)
					assert.Equal(t, "status", status, hw.LocalProtectionError)
					assert.Error(t, cause, status, "truncated")
				})
				t.Run(fmt.Sprintf("%v/%d/remote", op, length), func(t *testing.T) {
					expected := hw.RemoteAccessError
					if op == hw.OpSend {
						expected = hw.RemoteOperationError
					}
					status, _, cause := run(t, op, length, localMemory, remoteFile)
					assert.Equal(t, "status", status, expected)
					assert.Contains(t, fmt.Sprint(cause), "truncated")
				})
			}
		}
	})
}
