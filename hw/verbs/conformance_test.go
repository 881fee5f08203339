//go:build verbs && cgo

package verbs_test

import (
	"errors"
	"flag"
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/verbs"
	"github.com/dpeng/dpeng/hw/verbs/internal/selftest"
	"github.com/dpeng/dpeng/internal/sysfs"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
	"github.com/dpeng/dpeng/internal/testutil/hwtest"
)

var (
	deviceName = flag.String("device", "", "the kernel device to test, such as mlx5_0")
	direct     = flag.Bool("direct", false, "use the direct path")
	sample     = flag.Uint("sample", 1, "run about one in N conformance tests")
)

func TestMain(m *testing.M) { enginetest.Main(m) }

// findDevice returns the device named by -device. There is no default, because a device may be
// in production use.
func findDevice(tb testing.TB) *sysfs.Device {
	tb.Helper()
	if *deviceName == "" {
		tb.Skip("name a kernel device with -device; test/lab runs this on Soft-RoCE")
	}
	return assert.Must(sysfs.Find(sysfs.Host, *deviceName))(tb)
}

func openDevice(tb testing.TB) hw.Device {
	tb.Helper()
	return assert.Must(verbs.Open(verbs.Config{Name: findDevice(tb).Name, Direct: *direct}))(tb)
}

// TestConformance opens the device twice, so no traffic leaves the adapter.
func TestConformance(t *testing.T) {
	kind := "adapter"
	if findDevice(t).Driver == "rxe" {
		kind = "rxe"
	}
	hwtest.Run(t, hwtest.Target{Name: kind, Sample: uint32(*sample), Open: func(tb testing.TB) (a, b hw.Device) {
		return openDevice(tb), openDevice(tb)
	}})
}

// TestSelfTest runs the direct path's self-test on the selected data path.
func TestSelfTest(t *testing.T) {
	dev := openDevice(t)
	assert.OK(t, errors.Join(selftest.Run(dev, assert.Timeout), dev.Close()))
}
