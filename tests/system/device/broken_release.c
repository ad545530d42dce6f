/* A release that asks for a device, says as its keeper that it is ready, and then never serves.
 * The keeper ends after LIFE_MS. */
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

int main(int count, char **arguments) {
    if (count > 1 && !strcmp(arguments[1], "keep")) {
        fputs("ready", stdout);
        fclose(stdout);
        usleep(LIFE_MS * 1000);
        return 1;
    }
    struct sockaddr_un address = {.sun_family = AF_UNIX, .sun_path = "run/disk.ctl"};
    int control = socket(AF_UNIX, SOCK_STREAM, 0);
    char reply[4096] = "";
    if (connect(control, (struct sockaddr *)&address, sizeof address) ||
        dprintf(control, "{\"request\": \"upgrade\"}\n") < 0 ||
        read(control, reply, sizeof reply - 1) <= 0)
        return 1;
    fputs(reply, stdout);
}
