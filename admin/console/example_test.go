package console_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/admin/console"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/connect"
)

// An application mounts the console behind its own authentication.
func Example() {
	dir := must(os.MkdirTemp("", "example"))
	defer os.RemoveAll(dir)
	store := must(connect.Open("sqlite:"+filepath.Join(dir, "shop.db"), outbox.Config{}))
	defer store.Close()
	signedInOperator := func(*http.Request) string { return "" } // look in your own session here
	mux := http.NewServeMux()

	ops, err := admin.New(admin.Database{Store: store})
	if err != nil {
		panic(err)
	}
	handler, err := console.New(ops, console.Config{Authenticate: signedInOperator})
	if err != nil {
		panic(err)
	}
	mux.Handle("/admin/outbox/", handler)

	response := httptest.NewRecorder()
	mux.ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/admin/outbox/dead", nil))
	fmt.Println(response.Code)
	// Output: 401
}
