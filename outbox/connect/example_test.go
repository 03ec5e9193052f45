package connect_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/connect"
)

func ExampleOpen() {
	dir, err := os.MkdirTemp("", "example")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(dir)

	store, err := connect.Open("sqlite:"+filepath.Join(dir, "shop.db"), outbox.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()
	if err := store.Migrate(context.Background()); err != nil {
		log.Fatal(err)
	}
	fmt.Println(store.Dialect(), store.Schema())
	// Output: sqlite postrider
}
