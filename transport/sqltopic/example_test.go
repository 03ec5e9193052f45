package sqltopic_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/transport/sqltopic"
)

func ExampleNewSource() {
	var reports outbox.Sink // a consumer

	source, err := sqltopic.NewSource(os.Getenv("TOPICS_DB"), sqltopic.SourceConfig{Group: "reporting", Topics: []string{"ticket"}})
	if err != nil {
		log.Fatal(err)
	}
	if err := source.Deliver(context.Background(), reports); err != nil {
		log.Fatal(err)
	}
}

func ExampleWatermillTopic() {
	fmt.Println(sqltopic.WatermillTopic("ticket"))
	fmt.Println(sqltopic.WatermillTopic("help desk"))
	// Output:
	// ticket
	// sha256_18bf8515fa39e7c1e5e73443fbdbce92
}
