package e2e

import (
	"testing"
)

// The tokens that [StartService] gives to each service.
var (
	Tokens       = map[string]string{"acme": "token-of-the-tenant-acme", "globex": "token-of-the-tenant-globex"}
	ArchiveToken = "token-of-the-archive"
)

// A Service is a process with an HTTP address, which it keeps across restarts.
type Service struct {
	*Process
	Address string
}

// StartService starts "helpdesk tickets", "helpdesk reporting" or "postrider
// relay" on a free address, and waits until it is ready.
func StartService(t testing.TB, args ...string) Service {
	t.Helper()
	address := FreeAddress(t)
	env := []string{"POSTRIDER_LISTEN=" + address}
	if args[0] == "helpdesk" {
		env = append(env, "POSTRIDER_TOKENS=acme="+Tokens["acme"]+",globex="+Tokens["globex"], "POSTRIDER_TICKETS_ARCHIVE_TOKEN="+ArchiveToken)
	}
	s := Service{Start(t, env, args...), address}
	s.WaitReady(address)
	return s
}

// Restart starts a service that has ended, and waits until it is ready.
func (s Service) Restart() {
	s.t.Helper()
	s.Start()
	s.WaitReady(s.Address)
}

// A Helpdesk is the three processes.
type Helpdesk struct {
	Tickets, Relay, Reporting Service
}

// StartHelpdesk starts the three processes on two databases and a broker. Unless
// reportingFlags name an archive, no repair can hide a message that was lost.
func StartHelpdesk(t testing.TB, ticketsDB, broker, reportingDB string, reportingFlags ...string) Helpdesk {
	t.Helper()
	return Helpdesk{
		Tickets:   StartService(t, "helpdesk", "tickets", "--db", ticketsDB),
		Relay:     StartService(t, "postrider", "relay", "--db", ticketsDB, "--to", broker),
		Reporting: StartService(t, append([]string{"helpdesk", "reporting", "--db", reportingDB, "--from", broker}, reportingFlags...)...),
	}
}

// Client returns a client for one of the tenants in [Tokens].
func (h Helpdesk) Client(tenant string) Client {
	return Client{Tickets: h.Tickets.Address, Reporting: h.Reporting.Address, Token: Tokens[tenant]}
}
