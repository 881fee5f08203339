import java.io.File;
import org.HdrHistogram.*;

// Relog reads the log args[0] with the reference implementation and writes it again as args[1]. For each interval it
// prints the tag, the start and end in milliseconds, the count, and the percentiles that the other arguments name.
public class Relog {
    public static void main(String[] args) throws Exception {
        HistogramLogReader in = new HistogramLogReader(new File(args[0]));
        HistogramLogWriter out = new HistogramLogWriter(new File(args[1]));
        out.outputLogFormatVersion();
        out.outputLegend();
        for (Histogram h; (h = (Histogram) in.nextIntervalHistogram()) != null; ) {
            System.out.print((h.getTag() == null ? "-" : h.getTag()) + " " + h.getStartTimeStamp() + " " + h.getEndTimeStamp());
            System.out.print(" " + h.getTotalCount());
            for (int i = 2; i < args.length; i++) {
                System.out.print(" " + h.getValueAtPercentile(Double.parseDouble(args[i])));
            }
            System.out.println();
            out.outputIntervalHistogram(h);
        }
        out.close();
    }
}
