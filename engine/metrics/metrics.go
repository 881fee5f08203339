// Package metrics exports an engine's statistics to Prometheus.
//
//	prometheus.MustRegister(metrics.NewCollector(e))
//
// On each scrape the collector calls [engine.Engine.Stats] once and converts the
// snapshot to constant metrics. Every series has the label "device". To register two
// engines with the same device name, add a label with [prometheus.WrapRegistererWith].
package metrics

import (
	"strconv"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
)

// A family describes the series that share a metric name. collect calls emit once for each.
type family struct {
	name, help string
	valueType  prometheus.ValueType
	labels     []string
	collect    func(s *engine.Stats, emit emitter)
}

type emitter func(value float64, labels ...string)

const (
	counter = prometheus.CounterValue
	gauge   = prometheus.GaugeValue
)

type number interface{ int | uint64 | float64 }

func newScalarFamily[T number](name, help string, valueType prometheus.ValueType, getValue func(*engine.Stats) T) family {
	return family{name, help, valueType, nil, func(s *engine.Stats, emit emitter) { emit(float64(getValue(s))) }}
}

func newQueueFamily[T number](name, help string, valueType prometheus.ValueType, getValue func(*engine.Stats) (send, receive T)) family {
	return family{name, help, valueType, []string{"queue"}, func(s *engine.Stats, emit emitter) {
		send, receive := getValue(s)
		emit(float64(send), "send")
		emit(float64(receive), "receive")
	}}
}

func newPortFamily(name, help string, getValue func(*hw.Counters) uint64) family {
	return family{name, help, counter, []string{"port"}, func(s *engine.Stats, emit emitter) {
		for i := range s.Ports {
			emit(float64(getValue(&s.Ports[i])), strconv.Itoa(i+1))
		}
	}}
}

var families = []family{
	newQueueFamily("operations_total", "Work requests posted to send queues, and receives that completed successfully.", counter,
		func(s *engine.Stats) (uint64, uint64) { return s.Posted, s.Received }),
	newQueueFamily("bytes_total", "Bytes of the operations counted in dpeng_operations_total.", counter,
		func(s *engine.Stats) (uint64, uint64) { return s.PostedBytes, s.ReceivedBytes }),
	newQueueFamily("queue_depth", "Outstanding work requests, summed over all QPs.", gauge,
		func(s *engine.Stats) (int, int) { return s.Sending, s.Receiving }),
	{"errors_total", "Completions with an error status.", counter, []string{"status"}, func(s *engine.Stats, emit emitter) {
		for status := hw.Success + 1; int(status) < len(s.Failed); status++ {
			emit(float64(s.Failed[status]), status.Name())
		}
	}},

	newScalarFamily("qps", "Open queue pairs.", gauge, func(s *engine.Stats) int { return s.QPs }),
	newScalarFamily("cqs", "Open completion queues.", gauge, func(s *engine.Stats) int { return s.CQs }),
	newScalarFamily("connections", "Open connections from Dial and Listen.", gauge, func(s *engine.Stats) int { return s.Conns }),

	newScalarFamily("pollers", "Poller goroutines.", gauge, func(s *engine.Stats) int { return s.Pollers }),
	newScalarFamily("pollers_awake", "Pollers that are not asleep.", gauge, func(s *engine.Stats) int { return s.PollersAwake }),
	newScalarFamily("poller_busy_seconds_total", "Time that pollers spent processing work.", counter, func(s *engine.Stats) float64 { return s.Busy.Seconds() }),
	newScalarFamily("poller_sleeps_total", "Times that a poller went to sleep.", counter, func(s *engine.Stats) uint64 { return s.Sleeps }),
	newScalarFamily("pollers_replaced_total", "Pollers that were replaced because they were blocked or not scheduled.", counter, func(s *engine.Stats) uint64 { return s.Replaced }),

	newPortFamily("packets_sent_total", "Packets sent.", func(c *hw.Counters) uint64 { return c.PacketsSent }),
	newPortFamily("packets_received_total", "Packets received.", func(c *hw.Counters) uint64 { return c.PacketsReceived }),
	newPortFamily("retransmits_total", "Packets retransmitted.", func(c *hw.Counters) uint64 { return c.Retransmits }),
	newPortFamily("timeouts_total", "ACK timeouts.", func(c *hw.Counters) uint64 { return c.Timeouts }),
	newPortFamily("duplicates_total", "Duplicate requests received.", func(c *hw.Counters) uint64 { return c.Duplicates }),
	newPortFamily("out_of_order_total", "Packets received after a PSN gap.", func(c *hw.Counters) uint64 { return c.OutOfOrder }),
	newPortFamily("rnr_naks_total", "RNR NAKs sent because no receive was posted.", func(c *hw.Counters) uint64 { return c.RNRNAKs }),
	newPortFamily("refused_total", "Requests rejected as invalid, or for a key, bounds or access flags violation.", func(c *hw.Counters) uint64 { return c.Refused }),
	newPortFamily("congestion_total", "Congestion notifications received.", func(c *hw.Counters) uint64 { return c.Congestion }),
	{"drops_total", "Packets dropped.", counter, []string{"port", "cause"}, func(s *engine.Stats, emit emitter) {
		for i, counters := range s.Ports {
			for cause, n := range counters.Drops() {
				emit(float64(n), strconv.Itoa(i+1), cause)
			}
		}
	}},
}

type collector struct {
	engine  *engine.Engine
	descs   []*prometheus.Desc // descs[i] describes families[i]
	latency *prometheus.Desc
}

// NewCollector returns a collector that takes one snapshot of e for each scrape.
func NewCollector(e *engine.Engine) prometheus.Collector {
	device := prometheus.Labels{"device": e.Info().Name}
	c := &collector{engine: e, latency: prometheus.NewDesc("dpeng_latency_seconds",
		"Time from a post to the poll of its completion, sampled for one post in 64.", nil, device)}
	for _, f := range families {
		c.descs = append(c.descs, prometheus.NewDesc("dpeng_"+f.name, f.help, f.labels, device))
	}
	return c
}

func (c *collector) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range c.descs {
		out <- desc
	}
	out <- c.latency
}

func (c *collector) Collect(out chan<- prometheus.Metric) {
	stats := c.engine.Stats()
	for i, f := range families {
		f.collect(&stats, func(value float64, labels ...string) {
			out <- prometheus.MustNewConstMetric(c.descs[i], f.valueType, value, labels...)
		})
	}
	latency, total, buckets := &stats.Latency, uint64(0), map[float64]uint64{}
	for i, n := range latency.Counts {
		if total += n; i < len(latency.Counts)-1 {
			buckets[latency.Bound(i).Seconds()] = total
		}
	}
	out <- prometheus.MustNewConstHistogram(c.latency, total, latency.Seconds, buckets)
}
