package main

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/spf13/pflag"
	"golang.org/x/net/netutil"

	"github.com/dpeng/dpeng/bench"
	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/engine/metrics"
)

// maxScrapeConnections keeps scrapes well below the file descriptor margin of a soak's leak check.
const maxScrapeConnections = 4

// metricsFlag serves the statistics of the engine that a command opened most recently.
type metricsFlag struct {
	address string

	mu       sync.Mutex // guards current; registry is set before any engine is opened
	registry *prometheus.Registry
	current  prometheus.Collector
}

func (m *metricsFlag) defineFlags(f *pflag.FlagSet) {
	f.StringVar(&m.address, "metrics", "", "serve Prometheus metrics at http://`ADDR`/metrics; a bare port is on loopback")
}

// serve starts the server if the flag was given, and returns a function that stops it.
func (m *metricsFlag) serve(ctx context.Context, stderr io.Writer) (stop func(), err error) {
	if m.address == "" {
		return func() {}, nil
	}
	if !strings.Contains(m.address, ":") {
		m.address = "127.0.0.1:" + m.address
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", m.address)
	if err != nil {
		return nil, bench.BadInput(fmt.Errorf("--metrics is %q, expected an available PORT or HOST:PORT: %w", m.address, err))
	}
	m.registry = prometheus.NewRegistry()
	m.registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(m.registry, promhttp.HandlerOpts{}))
	server := &http.Server{Handler: mux, ReadTimeout: 5 * time.Second, WriteTimeout: 10 * time.Second}
	server.SetKeepAlivesEnabled(false)
	go func() { _ = server.Serve(netutil.LimitListener(listener, maxScrapeConnections)) }() // Serve returns only after Close.
	fmt.Fprintf(stderr, "metrics at http://%v/metrics\n", listener.Addr())
	return func() { _ = server.Close() }, nil
}

// setEngine replaces the collector of the previous engine, if any, with one for e.
func (m *metricsFlag) setEngine(e *engine.Engine) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.registry == nil {
		return
	}
	if m.current != nil {
		m.registry.Unregister(m.current)
	}
	m.current = metrics.NewCollector(e)
	m.registry.MustRegister(m.current)
}
