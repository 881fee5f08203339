package metrics_test

import (
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/engine/metrics"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
)

func TestMain(m *testing.M) { enginetest.Main(m) }

// scrape returns each series' value, or a histogram's count, by its name and label values.
func scrape(t *testing.T, registry *prometheus.Registry) map[string]float64 {
	t.Helper()
	values := map[string]float64{}
	for _, family := range assert.Must(registry.Gather())(t) {
		for _, m := range family.GetMetric() {
			name := strings.TrimPrefix(family.GetName(), "dpeng_")
			for _, label := range m.GetLabel() {
				if label.GetName() != "device" {
					name += " " + label.GetValue()
				}
			}
			values[name] = m.GetCounter().GetValue() + m.GetGauge().GetValue() + float64(m.GetHistogram().GetSampleCount())
		}
	}
	return values
}

func TestCollectorExportsEngineStats(t *testing.T) {
	a, b := enginetest.NewConnectedPair(t, engine.Config{})
	collector, registry := metrics.NewCollector(a.Engine), prometheus.NewPedanticRegistry()
	assert.OK(t, registry.Register(collector))
	assert.Equal(t, "lint problems", len(assert.Must(testutil.CollectAndLint(collector))(t)), 0)

	a.SubscribeRecorder()
	for id := range uint64(64) {
		assert.Must(a.QP.PostSend(a.MakeSendWRs(hw.OpWrite, b.MR.Remote(), id)))(t)
	}
	a.PostRecvs(1, 2)
	assert.WaitUntil(t, "the writes", func() bool { return scrape(t, registry)["queue_depth send"] == 0 })
	assert.OK(t, a.QP.Flush())
	assert.WaitUntil(t, "the flush", func() bool { return scrape(t, registry)["errors_total flushed"] == 2 })

	actual := scrape(t, registry)
	for name, expected := range map[string]float64{
		"operations_total send": 64, "bytes_total send": 512, "operations_total receive": 0, "errors_total retry_exceeded": 0,
		"latency_seconds": 1, "pollers": 1, "retransmits_total 1": 0, "drops_total bad_icrc 1": 0,
	} {
		value, found := actual[name]
		assert.Equal(t, name, []any{value, found}, []any{expected, true})
	}
	enginetest.Close(t, a.Engine)
	assert.Equal(t, "after Close", scrape(t, registry)["operations_total send"], 64)
}
