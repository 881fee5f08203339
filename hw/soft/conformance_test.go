package soft_test

import (
	"crypto/rand"
	"os"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/internal/format/mlx4"
	"github.com/dpeng/dpeng/hw/internal/format/mlx5"
	"github.com/dpeng/dpeng/hw/internal/format/mthca"
	"github.com/dpeng/dpeng/hw/soft"
	"github.com/dpeng/dpeng/internal/testutil/hwtest"
	"github.com/dpeng/dpeng/internal/testutil/netlab"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// formatPairs lists the ring formats of the two devices.
var formatPairs = []struct {
	name      string
	near, far format.Format
}{
	{"mlx5", mlx5.Format{}, mlx5.Format{}},
	{"mlx4", mlx4.Format{}, mlx4.Format{WideCQEs: true}},
	{"mthca", mthca.Format{}, mthca.Format{}},
	{"mlx4-mlx5", mlx4.Format{WideCQEs: true}, mlx5.Format{}},
	{"mlx5-mthca", mlx5.Format{}, mthca.Format{}},
	{"mthca-mlx4", mthca.Format{}, mlx4.Format{}},
}

// runConformance runs the suite on a link. With DPENG_MATRIX=full it runs every test for
// every pair of formats. Otherwise it runs one test in samples[name] for each pair in
// samples, and a different subset for each.
func runConformance(t *testing.T, kind string, samples map[string]uint32, open func(tb testing.TB, near, far soft.Config) (a, b hw.Device)) {
	for _, pair := range formatPairs {
		target := hwtest.Target{Name: kind, Sample: samples[pair.name], Open: func(tb testing.TB) (a, b hw.Device) {
			return open(tb, soft.Config{Format: pair.near}, soft.Config{Format: pair.far})
		}}
		if os.Getenv("DPENG_MATRIX") == "full" {
			target.Sample = 1
		}
		if target.Sample > 0 {
			t.Run(pair.name, func(t *testing.T) { hwtest.Run(t, target) })
		}
	}
}

func TestConformance(t *testing.T) {
	runConformance(t, "shm", map[string]uint32{"mlx5": 1, "mlx4": 6, "mthca": 6}, func(tb testing.TB, near, far soft.Config) (a, b hw.Device) {
		near.Name = "shm:test-" + rand.Text()[:12]
		far.Name = near.Name
		return openDevice(tb, near), openDevice(tb, far)
	})
}

func TestConformanceOnLoopback(t *testing.T) {
	runConformance(t, "udp", map[string]uint32{"mlx5": 6, "mthca-mlx4": 16}, func(tb testing.TB, near, far soft.Config) (a, b hw.Device) {
		near.Name, far.Name = "udp:127.0.0.1:0", "udp:127.0.0.1:0"
		return openDevice(tb, near), openDevice(tb, far)
	})
}

func TestConformanceBetweenHosts(t *testing.T) {
	for _, link := range []struct {
		name      string
		mtu       int
		near, far string
		formats   string
	}{
		{"IPv4", 1500, "udp:eth0", "udp:eth0", "mlx5-mthca"},
		{"IPv6", 9000, "udp:fd78::1", "udp:fd78::2", "mlx4-mlx5"},
		{"eth", 9000, "eth:eth0", "eth:eth0", "mthca-mlx4"},
		{"VLAN", 1500, "eth:eth0:5", "eth:eth0:5", "mlx4-mlx5"},
	} {
		t.Run(link.name, func(t *testing.T) {
			nearHost, farHost := netlab.NewHostPair(t, link.mtu)
			kind, _, _ := strings.Cut(link.near, ":")
			runConformance(t, kind, map[string]uint32{link.formats: 24}, func(tb testing.TB, near, far soft.Config) (a, b hw.Device) {
				near.Name, far.Name = link.near, link.far
				nearHost.Do(func() { a = openDevice(tb, near) })
				farHost.Do(func() { b = openDevice(tb, far) })
				return a, b
			})
		})
	}
}

func openDevice(tb testing.TB, cfg soft.Config) hw.Device {
	tb.Helper()
	dev, err := soft.Open(cfg)
	if err != nil {
		tb.Fatal(err)
	}
	return dev
}
