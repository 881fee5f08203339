package netconn_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/engine/netconn"
)

// Package net/http needs only a listener and a dial function.
func Example() {
	e := must(engine.Open(engine.Config{}))
	defer func() { _ = e.Close(context.Background()) }()

	listener := must(netconn.Listen(e, ":0"))
	go func() {
		_ = http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			fmt.Fprintln(w, r.Method, r.URL.Path, "over", listener.Addr().Network())
		}))
	}()

	client := http.Client{Transport: &http.Transport{
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) { return netconn.Dial(ctx, e, address) },
	}}
	response := must(client.Get(fmt.Sprintf("http://localhost:%d/hello", listener.Addr().(netconn.Addr).Port())))
	defer func() { _ = response.Body.Close() }()
	must(io.Copy(os.Stdout, response.Body))
	// Output: GET /hello over rdma
}

// must replaces a real program's error handling.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}
