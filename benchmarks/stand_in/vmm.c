/* A stand-in for Firecracker that runs no guest and answers at once, so that a benchmark sees only the
 * control plane.
 *
 * It speaks Firecracker's API in the real jail, opens the real disks and memory image, and answers envd's
 * calls on the real tap. Its TCP keeps no state and retransmits nothing: each reply is made from the segment
 * that it answers. */

#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <net/ethernet.h>
#include <netinet/ip.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define MAX_CLIENTS 16
#define NO_CONTENT "HTTP/1.1 204 No Content\r\n\r\n"

struct __attribute__((packed)) frame {
    struct ether_header ethernet;
    struct iphdr ip;
    struct tcphdr tcp;
    char rest[2048];
};

enum {
    TAP,
    LISTENER,
    FIRST_CLIENT
};
static struct pollfd polled[FIRST_CLIENT + MAX_CLIENTS];
static long memory_mib;

static int must(int result, const char *what)
{
    if (result < 0) {
        perror(what);
        exit(1);
    }
    return result;
}

static bool starts(const char *text, const char *start)
{
    return !strncmp(text, start, strlen(start));
}

static void open_devices(void)
{
    struct ifreq request = {.ifr_name = "tap0", .ifr_flags = IFF_TAP | IFF_NO_PI};
    polled[TAP].fd = must(open("/dev/net/tun", O_RDWR), "tun");
    must(ioctl(polled[TAP].fd, TUNSETIFF, &request), "tap0");
    must(open("/vm/root.disk", O_RDWR), "root disk");
    must(open("/vm/tools.disk", O_RDONLY), "tools drive");
}

/* The state is the size of the memory, and the memory has one page. */
static void save(void)
{
    int state = must(creat("/work/state", 0600), "state"), pages = must(creat("/work/pages", 0600), "pages");
    must(write(state, &memory_mib, sizeof memory_mib), "state");
    must(write(pages, "page", 4), "pages");
    must(ftruncate(pages, memory_mib << 20), "pages");
    close(state);
    close(pages);
}

static void load(void)
{
    must(read(must(open("/work/state", O_RDONLY), "state"), &memory_mib, sizeof memory_mib), "state");
    must(open("/vm/memory", O_RDONLY), "memory image");
    open_devices();
}

static void answer_api(struct pollfd *client)
{
    static const char size_key[] = "\"mem_size_mib\":";
    char request[4096] = {0};
    if (read(client->fd, request, sizeof request - 1) <= 0) {
        close(client->fd);
        client->fd = -1;
        return;
    }
    if (starts(request, "PUT /machine-config"))
        memory_mib = atol(strstr(request, size_key) + strlen(size_key));
    else if (starts(request, "PUT /actions"))
        open_devices();
    else if (starts(request, "PUT /snapshot/create"))
        save();
    else if (starts(request, "PUT /snapshot/load"))
        load();
    send(client->fd, NO_CONTENT, strlen(NO_CONTENT), MSG_NOSIGNAL);
}

/* Empty while the request goes on in a later segment. */
static const char *answer_envd(const char *segment, size_t length)
{
    if (strstr(segment, "Expect: 100-continue"))
        return "HTTP/1.1 100 Continue\r\n\r\n";
    bool ends_head = length >= 4 && !strcmp(segment + length - 4, "\r\n\r\n");
    if (ends_head)
        return strstr(segment, "Content-Length: ") && !strstr(segment, "Content-Length: 0") ? "" : NO_CONTENT;
    return length && segment[length - 1] == '}' ? NO_CONTENT : "";
}

static uint16_t checksum(const void *data, size_t length, uint32_t sum)
{
    for (size_t at = 0; at < length; at++)
        sum += ((const uint8_t *)data)[at] << (at % 2 ? 0 : 8);
    while (sum >> 16)
        sum = (sum & 0xffff) + (sum >> 16);
    return htons(~sum);
}

static void answer_segment(void)
{
    struct frame in = {0}, out = {0};
    if (read(polled[TAP].fd, &in, sizeof in - 1) <= 0 || ntohs(in.ethernet.ether_type) != ETHERTYPE_IP ||
        in.ip.protocol != IPPROTO_TCP || in.tcp.rst)
        return;
    size_t length = ntohs(in.ip.tot_len) - sizeof in.ip - in.tcp.doff * 4;
    if (!length && !in.tcp.syn)
        return;
    const char *reply = answer_envd(in.rest + in.tcp.doff * 4 - sizeof in.tcp, length);
    size_t tcp_bytes = sizeof out.tcp + strlen(reply);

    memcpy(out.ethernet.ether_dhost, in.ethernet.ether_shost, ETH_ALEN);
    memcpy(out.ethernet.ether_shost, in.ethernet.ether_dhost, ETH_ALEN);
    out.ethernet.ether_type = in.ethernet.ether_type;
    out.ip = in.ip;
    out.ip.saddr = in.ip.daddr, out.ip.daddr = in.ip.saddr;
    out.ip.tot_len = htons(sizeof out.ip + tcp_bytes), out.ip.check = 0;
    out.ip.check = checksum((char *)&out + offsetof(struct frame, ip), sizeof out.ip, 0);
    out.tcp.source = in.tcp.dest, out.tcp.dest = in.tcp.source;
    out.tcp.seq = in.tcp.ack_seq, out.tcp.ack_seq = htonl(ntohl(in.tcp.seq) + length + in.tcp.syn);
    out.tcp.doff = sizeof out.tcp / 4, out.tcp.syn = in.tcp.syn, out.tcp.ack = 1, out.tcp.window = 0xffff;
    strcpy(out.rest, reply);
    /* The addresses end the IP header, so they and the segment are one run of bytes. */
    const char *addresses = (char *)&out + offsetof(struct frame, ip.saddr);
    out.tcp.check = checksum(addresses, 2 * sizeof out.ip.saddr + tcp_bytes, IPPROTO_TCP + tcp_bytes);
    must(write(polled[TAP].fd, &out, offsetof(struct frame, tcp) + tcp_bytes), "tap0");
}

int main(int count, char **arguments)
{
    if (count < 3)
        return puts("Firecracker v1.15.1") < 0;
    for (size_t at = 0; at < FIRST_CLIENT + MAX_CLIENTS; at++)
        polled[at] = (struct pollfd){.fd = -1, .events = POLLIN};
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strncpy(address.sun_path, arguments[2], sizeof address.sun_path - 1);
    int listener = polled[LISTENER].fd = must(socket(AF_UNIX, SOCK_STREAM, 0), "socket");
    must(bind(listener, (struct sockaddr *)&address, sizeof address), "bind");
    must(listen(listener, MAX_CLIENTS), "listen");

    while (must(poll(polled, FIRST_CLIENT + MAX_CLIENTS, -1), "poll")) {
        if (polled[TAP].revents)
            answer_segment();
        for (struct pollfd *client = polled + FIRST_CLIENT; client < polled + FIRST_CLIENT + MAX_CLIENTS;
             client++) {
            if (client->revents) {
                answer_api(client);
            } else if (client->fd < 0 && polled[LISTENER].revents) {
                client->fd = accept(listener, NULL, NULL);
                polled[LISTENER].revents = 0;
            }
        }
    }
}
