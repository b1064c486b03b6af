#include "ibpmd/sim/daemon/server.hpp"

#include <sys/epoll.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <csignal>
#include <filesystem>

#include "ibpmd/sim/common/client.hpp"
#include "ibpmd/sim/daemon/cable.hpp"
#include "ibpmd/sim/daemon/faults.hpp"
#include "ibpmd/sim/daemon/session.hpp"
#include "ibpmd/sim/daemon/status.hpp"

namespace ibpmd::sim {
namespace {

struct Connection {
  void reply(Processes::Result result) {
    stream->send(bytes_of(protocol::Reply{result.code, static_cast<uint32_t>(result.body.size())}),
                 std::move(result.fds));
    stream->send(result.body);
  }

  std::optional<Stream> stream;
  std::optional<Session> session;
};

class Server {
 public:
  Server(Plan& plan, Fd listener)
      : subnet_(plan, loop_, state_directory()), listener_(std::move(listener)) {
    sigset_t caught;
    sigemptyset(&caught);
    for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGCHLD}) sigaddset(&caught, number);
    sigprocmask(SIG_BLOCK, &caught, nullptr);
    signals_ = Fd(signalfd(-1, &caught, SFD_CLOEXEC | SFD_NONBLOCK));
    loop_.watch(signals_.get(), EPOLLIN, [this] { take_signal(); });
    loop_.watch(listener_.get(), EPOLLIN | EPOLLET, [this] { accept_clients(); });
    stop_when_abandoned(socket_identity());
  }

  void run() {
    loop_.run([this] { subnet_.fabric().run(); });
    for (Host& host : subnet_.hosts()) managers_.stop(host);
    if (!abandoned_) remove_state();
  }

 private:
  using Reply = std::function<void(int code, const std::string& text)>;

  void take_signal() {
    signalfd_siginfo signal{};
    if (read(signals_.get(), &signal, sizeof signal) <= 0) return;
    signal.ssi_signo == SIGCHLD ? managers_.reap() : loop_.stop();
  }

  ino_t socket_identity() {
    struct stat status {};
    stat((subnet_.folder() + "/" + protocol::kSocketName).c_str(), &status);
    return status.st_ino;
  }

  // Once someone has deleted the folder, nobody can reach the daemon to stop it.
  void stop_when_abandoned(ino_t identity) {
    abandoned_ = socket_identity() != identity;
    if (abandoned_) return loop_.stop();
    abandonment_.start(std::chrono::seconds(2), [=, this] { stop_when_abandoned(identity); });
  }

  void accept_clients() {
    while (Fd socket{accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC)}) {
      // A client can run programs as us, through OpenSM's arguments.
      if (const uid_t user = peer_of(socket.get()).uid; user != geteuid() && user != 0) continue;
      const auto entry = connections_.insert(connections_.end(), std::make_shared<Connection>());
      (*entry)->stream.emplace(loop_, std::move(socket), [this, entry] {
        if (!serve_client(*entry)) connections_.erase(entry);
      });
    }
  }

  // False once the connection is over.
  bool serve_client(const std::shared_ptr<Connection>& connection) {
    Stream& stream = *connection->stream;
    // A capture then shows a datagram before the MADs that its sender wrote later.
    if (!subnet_.captures().empty()) subnet_.processes().drain();
    ByteView rest = stream.input;
    while (rest.size() >= sizeof(protocol::Request)) {
      const auto request = object_from<protocol::Request>(rest);
      if (request.body_size > protocol::kMaxBody) return false;
      if (rest.size() - sizeof request < request.body_size) break;
      answer(connection, request, rest.subspan(sizeof request, request.body_size));
      subnet_.fabric().run();
      rest = rest.subspan(sizeof request + request.body_size);
    }
    stream.input = to_bytes(rest);
    if (!stream.ended()) return true;
    subnet_.remove_capture(stream);
    stream.flush();
    if (stream.backlog() == 0) return false;
    linger(connection);
    return false;
  }

  // Keeps a capture's connection until the client has read the rest.
  void linger(const std::shared_ptr<Connection>& connection) {
    connection->session.reset();
    lingering_.push_back(connection);
    sweep_lingering();
  }

  void sweep_lingering() {
    std::erase_if(lingering_, [](const auto& old) { return old->stream->backlog() == 0; });
    if (!lingering_.empty())
      linger_timer_.start(std::chrono::milliseconds(10), [this] { sweep_lingering(); });
  }

  void answer(const std::shared_ptr<Connection>& connection, const protocol::Request& request,
              ByteView body) {
    const Reply reply = [weak = std::weak_ptr(connection), op = request.op](
                            int code, const std::string& text) {
      if (const auto client = weak.lock(); client && op != protocol::Op::kPost)
        client->reply({code, to_bytes(text_bytes(text))});
    };
    try {
      if (request.op == protocol::Op::kCommand)
        return run_command(split(as_text(body), '\0'), reply);
      Processes::Result result = execute(*connection, request, body);
      if (request.op != protocol::Op::kPost) connection->reply(std::move(result));
      if (request.op == protocol::Op::kCapture) subnet_.add_capture(*connection->stream);
    } catch (const Errno& error) {
      reply(-error.value, "");
    } catch (const std::exception& error) {
      reply(-EINVAL, error.what());
    }
  }

  Processes::Result execute(Connection& connection, const protocol::Request& request,
                            ByteView body) {
    if (request.op == protocol::Op::kCapture) return {};
    if (request.op == protocol::Op::kCable) return cables_.plug(std::string(as_text(body)));
    if (request.op == protocol::Op::kCounters) {
      subnet_.processes().collect();
      Tallies sum;
      for (const HostPort* port : subnet_.find_ports(std::string(as_text(body))))
        sum.add(subnet_.processes().tallies(*port));
      return {0, to_bytes(bytes_of(sum))};
    }
    if (request.op != protocol::Op::kHello) {
      require(connection.session.has_value(), EINVAL);
      return connection.session->execute(request, body);
    }
    Host& host = subnet_.find_host(std::string(as_text(body)));
    connection.session.emplace(subnet_, host, peer_of(connection.stream->fd()).pid);
    Processes::Result result{0, to_bytes(bytes_of(protocol::HostInfo{host.first_port}))};
    result.fds.push_back(duplicate(subnet_.board_memory()));
    return result;
  }

  void run_command(const Words& words, const Reply& reply) {
    const std::string& command = words.at(0);
    const Words arguments(words.begin() + 1, words.end());
    const Managers::Done done = [reply](const std::string& error) {
      reply(error.empty() ? 0 : -EINVAL, error);
    };
    if (command == "host") {
      Host& host = subnet_.find_host(arguments.at(0));
      subnet_.sysfs().publish(host);
      reply(0, host.name);
    } else if (command == "status") {
      managers_.survey([this, reply, as_json = !arguments.empty()](const Managers::Survey& survey) {
        reply(0, (as_json ? status_json : status_text)(subnet_, survey));
      });
    } else if (command == "fault") {
      faults_.inject(arguments, done);
    } else if (command == "sm") {
      manage(arguments, done);
    } else if (command == "missed") {
      reply(0, std::to_string(subnet_.captures().take_missed(std::stoi(arguments.at(0)))));
    } else if (command == "down") {
      reply(getpid(), "");
      loop_.stop();
    } else {
      fail("the daemon has no command '{}'; is it from another version?", command);
    }
  }

  // The words are the action, the host or "", the priority or "", and OpenSM's own arguments.
  void manage(const Words& words, const Managers::Done& done) {
    const std::string& action = words.at(0);
    if (action == "reload") return managers_.reload(done);
    Host& host = words.at(1).empty() ? managers_.usual_host() : subnet_.find_host(words[1]);
    Managers::Launch launch;
    if (!words.at(2).empty()) launch.priority = parse_count("--priority", words[2], 0, 15);
    launch.arguments.assign(words.begin() + 3, words.end());
    if (action != "start") managers_.stop(host);
    action == "stop" ? done("") : managers_.start(host, launch, done);
  }

  Loop loop_;
  Subnet subnet_;
  Managers managers_{subnet_};
  Faults faults_{subnet_, managers_};
  Cables cables_{subnet_};
  Fd listener_;
  Fd signals_;
  std::list<std::shared_ptr<Connection>> connections_, lingering_;
  Timer abandonment_{loop_.scheduler()}, linger_timer_{loop_.scheduler()};
  bool abandoned_ = false;
};

}  // namespace

void serve(Plan& plan, Fd listener) {
  Server server(plan, std::move(listener));
  server.run();
  // Questions to OpenSM may still be open, and their answers have nobody left to go to.
  _exit(0);
}

void remove_state() {
  std::error_code ignored;
  const bool made_directory =
      std::filesystem::exists(state_directory() + kMadeDirectoryMark, ignored);
  std::filesystem::remove_all(state_directory(), ignored);
  if (made_directory) rmdir(sim_directory().c_str());
}

}  // namespace ibpmd::sim
