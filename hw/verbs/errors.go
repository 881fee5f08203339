//go:build verbs && cgo

package verbs

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/verbs/internal/ibv"
	"github.com/dpeng/dpeng/internal/memutil"
	"github.com/dpeng/dpeng/internal/sysfs"
)

// explainOpen adds the likely cause to err, from opening a device that sysfs lists.
func explainOpen(d *sysfs.Device, err error) error {
	if d.Node == "" {
		return errors.New("the device has no uverbs node: modprobe ib_uverbs")
	}
	if errors.Is(err, ibv.ErrNotListed) {
		err = fmt.Errorf("libibverbs has no provider for the driver %q: install ibverbs-providers", d.Driver)
	}
	return cmp.Or(checkDeviceNode(d.Node, "ib_uverbs"), err)
}

// checkLocking fails if MLX5_SINGLE_THREADED disables the provider's locks. The provider would
// abort the process on the first concurrent call.
func checkLocking(driver string) error {
	if strings.HasPrefix(driver, "mlx5") && os.Getenv("MLX5_SINGLE_THREADED") == "1" {
		return fmt.Errorf("%w: dpeng calls the provider from several threads: unset MLX5_SINGLE_THREADED", hw.ErrInvalid)
	}
	return nil
}

// checkDeviceNode returns an error with a remedy if /dev/infiniband/name cannot be opened.
func checkDeviceNode(name, module string) error {
	file, err := os.OpenFile("/dev/infiniband/"+name, os.O_RDWR, 0)
	switch {
	case errors.Is(err, os.ErrNotExist):
		return fmt.Errorf("%w: modprobe %s, or in a container, pass it in with --device /dev/infiniband", err, module)
	case errors.Is(err, os.ErrPermission):
		return fmt.Errorf("%w: give this user read and write access to it, or in a container, pass it in with --device /dev/infiniband", err)
	case err != nil:
		return err
	}
	return file.Close()
}

func (d *device) portDownError(num int, p *hw.PortInfo) error {
	advice := "check its cable"
	if p.LinkLayer == hw.Ethernet {
		advice = fmt.Sprintf("ip link set %s up, and %s", cmp.Or(d.sysfs.Interface(num, 0), "IFACE"), advice)
	} else if p.State != hw.PortDown {
		advice = "start a subnet manager, such as opensm"
	}
	return fmt.Errorf("%w: port %d of %s is %v: %s", hw.ErrUnreachable, num, d.info.Name, p.State, advice)
}

const memlockAdvice = "raise it with ulimit -l, systemd's LimitMEMLOCK= or Docker's --ulimit memlock="

// getMemlockLimit returns RLIMIT_MEMLOCK in bytes, and whether it may have caused err.
func getMemlockLimit(err error) (uint64, bool) {
	var limit unix.Rlimit
	if !errors.Is(err, syscall.ENOMEM) && !errors.Is(err, syscall.EPERM) || unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil {
		return 0, false
	}
	return limit.Cur, limit.Cur != unix.RLIM_INFINITY
}

// getPinnedBytes returns the bytes that currently count against RLIMIT_MEMLOCK.
func getPinnedBytes() (bytes uint64) {
	status, _ := os.ReadFile("/proc/self/status") // On failure, the result is 0.
	_, after, _ := strings.Cut(string(status), "VmPin:")
	_, _ = fmt.Sscan(after, &bytes)
	return bytes << 10
}

// explainRegister adds the likely cause to err, from registering mem.
func explainRegister(mem []byte, err error) error {
	page := os.Getpagesize()
	requiredBytes := getPinnedBytes() + uint64(memutil.AlignUp(int(memutil.Addr(mem))%page+len(mem), page))
	if limit, ok := getMemlockLimit(err); ok && requiredBytes > limit {
		return fmt.Errorf("%w: with these %d bytes the process needs %d bytes of locked memory, and its limit is %d: %s",
			hw.ErrLimit, len(mem), requiredBytes, limit, memlockAdvice)
	}
	if errors.Is(err, syscall.EFAULT) {
		return fmt.Errorf("%w: the %d bytes at %#x are not all mapped with the requested access, or are backed by a file: %w", hw.ErrInvalid, len(mem), memutil.Addr(mem), err)
	}
	return err
}

// explainQueue adds the likely cause to err, from creating a queue whose sizes are each within
// the device's limits.
func explainQueue(err error) error {
	if limit, ok := getMemlockLimit(err); ok {
		return fmt.Errorf("%w: queues count against the locked-memory limit of %d bytes, of which %d are in use: %s: %w",
			hw.ErrLimit, limit, getPinnedBytes(), memlockAdvice, err)
	}
	if errors.Is(err, syscall.EINVAL) || errors.Is(err, syscall.ENOMEM) || errors.Is(err, syscall.ENOSPC) {
		return fmt.Errorf("%w: the device lacks the resources for the queue: use fewer queues, a smaller depth, fewer SGEs or less inline data: %w", hw.ErrLimit, err)
	}
	return err
}
