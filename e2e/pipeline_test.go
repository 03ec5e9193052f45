package e2e_test

import (
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/e2e"
	"github.com/postrider/postrider/internal/testbroker"
	"github.com/postrider/postrider/internal/testdb"
)

func TestMain(m *testing.M) { testdb.Main(m) }

func TestThreeProcessesOnPostgresAlone(t *testing.T) {
	database := testdb.PostgresURL(t)
	exercise(t, e2e.StartHelpdesk(t, database, database, database))
}

func TestThreeProcessesOnEachBroker(t *testing.T) {
	for _, kind := range []testbroker.Kind{testbroker.NATS, testbroker.Kafka, testbroker.RabbitMQ, testbroker.Redis} {
		t.Run(string(kind), func(t *testing.T) {
			t.Parallel()
			exercise(t, e2e.StartHelpdesk(t, testdb.PostgresURL(t), testbroker.Get(t, kind).URL(), testdb.PostgresURL(t)))
		})
	}
}

// exercise checks the report after live traffic, and after each downstream
// process has been away.
func exercise(t *testing.T, desk e2e.Helpdesk) {
	acme, globex := desk.Client("acme"), desk.Client("globex")
	require.NoError(t, acme.Drive(t.Context(), 10))
	require.NoError(t, globex.Drive(t.Context(), 5))
	require.Equal(t, 10, acme.Check(t))

	desk.Reporting.Stop()
	require.NoError(t, acme.Drive(t.Context(), 10))
	desk.Relay.Stop()
	require.NoError(t, globex.Drive(t.Context(), 5))
	desk.Relay.Restart()
	desk.Reporting.Restart()
	require.Equal(t, 20, acme.Check(t))
	require.Equal(t, 10, globex.Check(t))

	stranger := desk.Client("nobody")
	for _, request := range []string{"GET /tickets/1", "GET /reports/tickets/1"} {
		require.NoError(t, acme.Call(t.Context(), request, nil, nil))
		requireStatus(t, http.StatusNotFound, globex.Call(t.Context(), request, nil, nil))
		requireStatus(t, http.StatusUnauthorized, stranger.Call(t.Context(), request, nil, nil))
	}
	for _, service := range []e2e.Service{desk.Reporting, desk.Relay, desk.Tickets} {
		service.Stop()
		require.NotContains(t, service.Output(), "Drucker", "a subject is in the log")
		require.NotContains(t, service.Output(), testbroker.Password)
	}
}

func requireStatus(t *testing.T, status int, err error) {
	t.Helper()
	var refusal *e2e.StatusError
	require.ErrorAs(t, err, &refusal)
	require.Equal(t, status, refusal.Status, refusal.Body)
}

func TestReportingReadsTheOutboxWithNoBroker(t *testing.T) {
	testdb.EachURL(t, func(t *testing.T, newURL func() string) {
		database := newURL()
		client := e2e.Helpdesk{
			Tickets:   e2e.StartService(t, "helpdesk", "tickets", "--db", database),
			Reporting: e2e.StartService(t, "helpdesk", "reporting", "--db", newURL(), "--outbox", database),
		}.Client("acme")
		require.NoError(t, client.Drive(t.Context(), 10))
		require.Equal(t, 10, client.Check(t))
	})
}

// A ticket's first event goes to standard output, and so never reaches the broker.
func TestReportingRepairsWhatTheBrokerNeverHad(t *testing.T) {
	for _, archive := range []string{"http", "database"} {
		t.Run(archive, func(t *testing.T) {
			database, broker := testdb.SQLiteURL(t), testbroker.Get(t, testbroker.NATS).URL()
			desk := e2e.Helpdesk{Tickets: e2e.StartService(t, "helpdesk", "tickets", "--db", database)}
			var ticket e2e.Ticket
			require.NoError(t, desk.Client("acme").Call(t.Context(), "POST /tickets", map[string]string{"requester": "r", "subject": "s"}, &ticket))
			e2e.Run(t, nil, "postrider", "relay", "--db", database, "--to", "stdout", "--drain")

			flags := []string{"--outbox", database}
			if archive == "http" {
				flags = []string{"--archive", "http://" + desk.Tickets.Address + "/archive", "--archive-token", e2e.ArchiveToken}
			}
			desk.Reporting = e2e.StartService(t, append([]string{"helpdesk", "reporting", "--db", testdb.SQLiteURL(t), "--from", broker}, flags...)...)
			e2e.StartService(t, "postrider", "relay", "--db", database, "--to", broker)
			client := desk.Client("acme")
			require.NoError(t, client.Call(t.Context(), "POST /tickets/"+ticket.ID+"/assign", map[string]string{"assignee": "agent-1"}, nil))
			require.Equal(t, 1, client.Check(t))
		})
	}
}

func TestServicesWaitForADatabaseThatIsDown(t *testing.T) {
	server := testdb.OwnServer(t, "fsync=off")
	database := server.URL("postgres")
	desk := e2e.Helpdesk{
		Tickets:   e2e.StartService(t, "helpdesk", "tickets", "--db", database),
		Reporting: e2e.StartService(t, "helpdesk", "reporting", "--db", database, "--outbox", database),
	}
	services := []e2e.Service{desk.Tickets, desk.Reporting}
	for _, service := range services {
		service.Stop()
	}
	server.Stop()
	for _, service := range services {
		service.Start()
		service.WaitUntil("it to wait", func() bool { return strings.Contains(service.Output(), "waiting for the database") })
	}
	desk.Tickets.Stop() // which is no failure
	desk.Tickets.Start()
	require.NoError(t, server.Start())
	for _, service := range services {
		service.WaitReady(service.Address)
	}
	require.NoError(t, desk.Client("acme").Drive(t.Context(), 3))
	require.Equal(t, 3, desk.Client("acme").Check(t))
}
