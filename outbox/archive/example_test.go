package archive_test

import (
	"context"
	"fmt"
	"log"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"

	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/archive"
	"github.com/postrider/postrider/outbox/connect"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func Example() {
	ctx := context.Background()
	dir, err := os.MkdirTemp("", "example")
	check(err)
	defer os.RemoveAll(dir)
	store, err := connect.Open("sqlite:"+filepath.Join(dir, "shop.db"), outbox.Config{})
	check(err)
	defer store.Close()
	check(store.Migrate(ctx))
	_, err = archive.Import(ctx, store, strings.NewReader(
		`{"id":"e1","tenant":"acme","stream_type":"order","stream_id":"42","version":1,"type":"order.placed.v1","payload":"{}"}`,
	), archive.ImportConfig{})
	check(err)

	const token = "a-long-random-secret"
	handler, err := archive.NewHandler(store, archive.HandlerConfig{Grants: []archive.Grant{
		{Token: token, Tenants: []string{archive.All}, StreamTypes: []string{"order"}},
	}})
	check(err)
	server := httptest.NewServer(handler)
	defer server.Close()

	client, err := archive.NewClient(server.URL, archive.ClientConfig{Token: token})
	check(err)
	span := outbox.Span{Stream: outbox.Stream{Tenant: "acme", Type: "order", ID: "42"}, From: 1}
	check(client.Fetch(ctx, []outbox.Span{span}, func(batch []outbox.Message) error {
		fmt.Println(batch[0].Stream, batch[0].Version, batch[0].Type)
		return nil
	}))
	// Output: acme/order/42 1 order.placed.v1
}
